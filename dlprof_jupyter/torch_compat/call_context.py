"""Who watches the operators that run on this thread."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad, profiler
from torch.overrides import TorchFunctionMode

from dlprof_jupyter.torch_compat.eager import is_traced

_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C
_FRAMES: Any = eval_frame

without_subclasses = _C.DisableTorchFunctionSubclass
without_subclasses_or_modes = _C.DisableTorchFunction


def is_watched() -> bool:
    """Whether a compiler, tracer, transform or mode expects to see the user's own operators.

    A dispatch mode that is there to see what really runs says so with `sees_remedies`.
    """
    if is_traced() or forward_ad._current_level >= 0:
        return True
    if dispatch_modes := _C._len_torch_dispatch_stack():
        modes = map(_C._get_dispatch_stack_at, range(dispatch_modes))
        return not all(getattr(mode, "sees_remedies", False) for mode in modes)
    return False


def has_modes() -> bool:
    return bool(_C._len_torch_dispatch_stack() or _C._len_torch_function_stack())


def has_profiler() -> bool:
    return bool(profiler._is_profiler_enabled)


def is_inside_autograd_function() -> bool:
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def function_modes() -> list[TorchFunctionMode]:
    return [_C._get_function_stack_at(place) for place in range(_C._len_torch_function_stack())]


def hidden_from_compiler(function: _F) -> _F:
    """Dynamo ends its graph and calls this as it is. Unlike `disable`, it imports no Dynamo."""
    _skip(function, _FRAMES._FrameAction.SKIP)
    vars(function)["_torchdynamo_disable"] = True
    return function


def passed_over_by_compiler(function: _F) -> _F:
    """Dynamo starts no graph here, but may in what this calls."""
    _skip(function, _FRAMES._FrameAction.DEFAULT)
    return function


def _skip(function: Callable[..., Any], callees: Any) -> None:
    strategy = _FRAMES._FrameExecStrategy(_FRAMES._FrameAction.SKIP, callees)
    _FRAMES.set_code_exec_strategy(function.__code__, strategy)


@passed_over_by_compiler
def is_under_compiler() -> bool:
    """Whether Dynamo is reading this code, or waiting for a frame to compile."""
    return torch.compiler.is_compiling() or _FRAMES.get_eval_frame_callback() is not None
