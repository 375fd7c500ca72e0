"""Checks that the handlers of layers make on every call."""

from typing import Any

import torch
from torch import Tensor, nn

from dlprof_jupyter.torch_compat import onednn
from dlprof_jupyter.torch_compat.call_context import is_watched
from dlprof_jupyter.torch_compat.module_calls import is_bare

PLAIN_TYPES = (Tensor, nn.Parameter)


def is_plain_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """One argument, and nobody who would notice if the module's own code did not run."""
    return len(args) == 1 and not kwargs and not is_watched() and is_bare(module)


def is_plain_float(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and is_dense_float(tensor)


def is_dense(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def is_dense_float(tensor: Tensor) -> bool:
    return (
        tensor.dtype is torch.float32
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.numel() > 0
    )


def computes_in_float() -> bool:
    """Whether torch's own kernels would, and oneDNN may."""
    return onednn.is_on() and not torch.is_autocast_enabled("cpu")


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in tensors)
