"""The native kernel for a convolution and the pointwise one behind it."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from dlprof_jupyter.native.loading import library
from dlprof_jupyter.torch_compat.operators import native_function

Limits = tuple[float, float | None] | None


def takes(first: nn.Conv2d) -> bool:
    if library("conv_pair") is None:
        return False
    channels, inputs_of_each = first.weight.shape[:2]
    is_depthwise = first.groups == channels >= _lanes() and inputs_of_each == 1
    return first.groups == 1 or is_depthwise


def packed(weight: Tensor, bias: Tensor | None, groups: int) -> tuple[Tensor, Tensor]:
    """They share no memory with the arguments."""
    by_tap = weight.permute(2, 3, 1, 0).flatten(0, 2).clone(memory_format=torch.contiguous_format)
    own_bias = weight.new_zeros(len(weight))
    panels = by_tap if groups > 1 else torch.ops.dlprof_conv_pair.packed(by_tap)
    return panels, own_bias if bias is None else own_bias.copy_(bias)


def convolve(
    images: Tensor, first: nn.Conv2d, layers: Sequence[tuple[Tensor, Tensor, Limits]], pixels: int
) -> Tensor:
    """A layer is its packed weights, its bias and its activation. The result is channels-last."""
    geometry = (*first.weight.shape[2:], *first.stride, *first.padding, *first.dilation)
    weights, limits = list[Tensor](), list[float]()
    for panels, bias, own in layers:
        low, high = own or (-math.inf, None)
        weights += panels, bias
        limits += low, math.inf if high is None else high
    result: Tensor = _kernel()(images, weights, geometry, limits, first.groups > 1, pixels)
    return result


@cache
def _lanes() -> int:
    return int(torch.ops.dlprof_conv_pair.lanes())


@cache
def _kernel() -> Any:
    return native_function(torch.ops.dlprof_conv_pair.convolve.default)
