"""torch's entries that take a tensor and ask no `__torch_function__`."""

import gc
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.autograd import Variable
from torch.utils import dlpack

from dlprof_jupyter.torch_compat.call_context import hidden_from_compiler

_C: Any = torch._C
_LOOKED_UP_ON_EACH_CALL = (
    (_C.ScriptFunction, "__call__"),
    (_C.ScriptMethod, "__call__"),
    (_C._nested, "nested_tensor"),
)
RAW_COPIES_KEY = "TESTING_ONLY_GenericWrapper"


def handle_of(tensor: torch.Tensor) -> int:
    """The address of its TensorImpl."""
    return int(tensor._cdata)


def before_raw_entries(prepare: Callable[[Any], object]) -> None:
    """From now on, `prepare` gets their arguments first."""

    def preceded(call: Any) -> Any:
        @wraps(call)
        def prepared_call(*args: Any, **kwargs: Any) -> Any:
            prepare((args, kwargs))
            return call(*args, **kwargs)

        return hidden_from_compiler(prepared_call)

    Variable.__new__ = staticmethod(preceded(Variable.__new__))  # type: ignore[method-assign]
    for owner, name in _LOOKED_UP_ON_EACH_CALL:
        setattr(owner, name, preceded(getattr(owner, name)))
    exporter = preceded(_C._to_dlpack)
    _C._to_dlpack = torch.to_dlpack = dlpack.to_dlpack = exporter  # type: ignore[attr-defined]


def is_to_dlpack_held() -> bool:
    """Whether other code has torch's own function, and so would go around `prepare`."""
    ours = {id(vars(one)) for one in (_C, torch, dlpack)}
    if (function := getattr(wrapper := _C._to_dlpack, "__wrapped__", wrapper)) is not wrapper:
        ours.update(map(id, (vars(wrapper), *wrapper.__closure__)))
    for holder in gc.get_referrers(function):
        # Dynamo has it among the keys of its rules.
        is_key = type(holder) in (dict, set) and function in holder
        if id(holder) not in ours and not is_key:
            return True
    return False
