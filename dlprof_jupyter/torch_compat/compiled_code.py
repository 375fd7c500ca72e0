"""Sees through the compiler's wrappers and events, and keeps our code from being compiled."""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch._C._dynamo import eval_frame

from dlprof_jupyter.analysis.events import OP, Signature

_dynamo: Any = torch._dynamo
# Dynamo's own ranges around a compilation, which is reported apart.
_COMPILER_LABEL = re.compile(r"\w+_data: .*compile_id=")
_COMPILER_RANGE = re.compile(r"(dynamo|gc|entire_\w+_compile|.*\(dynamo_timed\))$")


def is_compiler_bookkeeping(signature: Signature) -> bool:
    return bool(
        (_COMPILER_RANGE if signature.kind == OP else _COMPILER_LABEL).match(signature.name)
    )


def type_name(module: torch.nn.Module) -> str:
    wrapped = isinstance(module, _dynamo.OptimizedModule)
    return type(module._orig_mod if wrapped else module).__name__


def never_compile(function: Callable[..., Any], and_callees: bool = True) -> None:
    """Keep Dynamo from compiling our own code when compiled code calls it."""
    action = eval_frame._FrameAction
    callees = action.SKIP if and_callees else action.DEFAULT
    strategy = eval_frame._FrameExecStrategy(action.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
