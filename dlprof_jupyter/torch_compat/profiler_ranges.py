"""Opens and closes the profiler's ranges, and tells where C++ may hold one open."""

import re
from contextlib import suppress
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from dlprof_jupyter.analysis.events import OP, Signature

_C: Any = torch._C
# Python code in these parts of torch never runs inside a range that C++ holds open.
_PLAIN_TORCH = (
    "torch.nn.",
    "torch.optim.",
    "torch.utils.data.",
    "torch.utils._contextlib",
    "torch.amp.",
    "torch.autograd.grad_mode",
    "torch.distributions.",
    "torch.functional",
    "torch._tensor",
    "torch._jit_internal",
)
# Dynamo's own ranges around a compilation, which is reported apart.
_COMPILER_LABEL = re.compile(r"\w+_data: .*compile_id=|.*\(dynamo_timed\)$")
_COMPILER_RANGE = re.compile(r"(dynamo|gc|entire_\w+_compile|.*\(dynamo_timed\))$")


def may_hold_a_range(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__") or ""
    # torch.autograd's own functions enter the engine through torch.autograd.graph.
    if module.startswith("torch.") and module != "torch.autograd":
        return not module.startswith(_PLAIN_TORCH)
    # From torch 2.14, no frame of torch's stands above the static forward of an autograd Function.
    name, arguments = frame.f_code.co_name, frame.f_code.co_varnames
    return name == "__torch_dispatch__" or (name == "forward" and arguments[:1] != ("self",))


def pack_hook_code() -> CodeType | None:
    """Operators call this thread's hook for saved tensors with no frame of torch's in between."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    hook = hooks[0] if hooks else None
    while isinstance(hook, partial):
        hook = hook.func
    function = hook if hasattr(hook, "__code__") else type(hook).__call__
    return getattr(function, "__code__", None)


def set_recording_on_this_thread(enabled: bool) -> None:
    _C._autograd._enable_record_function(enabled)


def open_range(name: str) -> Any:
    handle = _RecordFunctionFast(name)
    handle.__enter__()
    return handle


def close_range(handle: Any) -> None:
    """End one of our ranges, or end a user's label early (ending it again does nothing)."""
    if isinstance(handle, profiler.record_function):
        torch.ops.profiler._record_function_exit._RecordFunction(handle.record)
        return
    # Raised if another thread started a session after this range found none running.
    with suppress(RuntimeError):
        handle.__exit__(None, None, None)


def is_compiler_bookkeeping(signature: Signature) -> bool:
    return bool(
        (_COMPILER_RANGE if signature.kind == OP else _COMPILER_LABEL).match(signature.name)
    )
