"""What the recipes share. A recipe yields ways in which torch might make a call, best first."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.base.dtypes import ORDINARY
from dlprof_jupyter.projection.primitives import problems

Run = Callable[[], object]
Attempts = Iterator[Callable[[], Run]]
"""Each allocates its tensors when called, and may fail where torch has no such kernel."""

TORCH_DTYPES: dict[str, torch.dtype] = {
    dtype.short: getattr(torch, dtype.name) for dtype in ORDINARY if dtype.short
}
_ACTIVATIONS: dict[str, tuple[str, list[float], str]] = {
    "eltwise_relu": ("relu", [], ""),
    "eltwise_gelu_erf": ("gelu", [], "none"),
    "eltwise_gelu_tanh": ("gelu", [], "tanh"),
    "eltwise_tanh": ("tanh", [], ""),
    "eltwise_logistic": ("sigmoid", [], ""),
    "eltwise_swish": ("swish", [], ""),
    "eltwise_hardswish": ("hardswish", [], ""),
    "eltwise_hardsigmoid": ("hardsigmoid", [], ""),
    "eltwise_clip": ("hardtanh", [0.0, 6.0], ""),
}
_BLOCKED_CHANNELS = 16


def dtype_of(call: LibraryCall, role: str = "src") -> torch.dtype:
    return TORCH_DTYPES[problems.types_by_role(call)[role]]


def filled(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """Ordinary values: memory left as it was may hold denormals, which are slow."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    layout = formats.get(len(shape), torch.contiguous_format)
    tensor = torch.empty(list(shape), dtype=dtype, memory_format=layout)
    return tensor.uniform_(-1, 1) if dtype.is_floating_point else tensor.fill_(1)


def opaque(shape: Sequence[int], dtype: torch.dtype, blocked: bool = False) -> Tensor:
    """A tensor that oneDNN owns. Only a convolution's result comes blocked."""
    if not blocked:
        return filled(shape, dtype).to_mkldnn()
    batch, channels, *space = shape
    source = filled([batch, _BLOCKED_CHANNELS, *space], dtype).to_mkldnn()
    return convolve(source, filled([channels, _BLOCKED_CHANNELS, *[1] * len(space)], dtype))


def convolve(source: Tensor, weight: Tensor, groups: int = 1) -> Tensor:
    ones = [1] * (source.dim() - 2)
    return torch.mkldnn_convolution(source, weight, None, [0] * len(ones), ones, ones, groups)


def activation_of(call: LibraryCall) -> tuple[str, list[float], str]:
    """The logged post-op as the last three arguments of torch's fused operators."""
    names = problems.post_op_names(call)
    return next((_ACTIVATIONS[name] for name in names if name in _ACTIVATIONS), ("none", [], ""))


def pass_of(call: LibraryCall, function: Callable[..., Tensor], *inputs: Any) -> Run:
    """The function's forward or backward pass, whichever was logged."""
    if call.propagation != "forward_inference":
        inputs = tuple(tensor.detach().requires_grad_() for tensor in inputs)
    if not call.propagation.startswith("backward"):
        return partial(function, *inputs)
    result = function(*inputs)
    return partial(torch.autograd.grad, result, inputs, result.detach().clone(), retain_graph=True)
