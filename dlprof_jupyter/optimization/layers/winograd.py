"""3 x 3 convolution by Winograd's minimal filtering (Lavin and Gray, 2016), from matrix products.

A tile of 4 x 4 outputs takes 36 multiplications for each pair of channels, in place of 144.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dlprof_jupyter.native.loading import library
from dlprof_jupyter.torch_compat.call_context import without_subclasses
from dlprof_jupyter.torch_compat.eager import is_batched_gradient

# With these points the rounding error stays close to that of a direct convolution.
_POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}
TILES = tuple(_POINTS)
_LARGEST = 9000
_WIDEST_VECTOR = 16


class _Transforms(NamedTuple):
    """Each acts on a flattened tile."""

    inputs: Tensor
    weights: Tensor
    outputs: Tensor


def winograd_conv2d(images: Tensor, weight: Tensor, bias: Tensor | None, tile: int) -> Tensor:
    """As `conv2d` with a stride and a padding of 1. The result is dense, in either layout."""
    if min(weight.shape[:2]) >= _WIDEST_VECTOR and library("winograd"):
        return _NativeWinograd.apply(images, weight, bias, tile)  # type: ignore[no-untyped-call,no-any-return]
    outputs = _Winograd.apply(images, weight, tile)  # type: ignore[no-untyped-call]
    return outputs if bias is None else outputs.add_(bias[:, None, None])  # type: ignore[no-any-return]


def is_tame(images: Tensor) -> bool:
    """A NaN or a huge value, as marks missing data, would spoil its whole tile."""
    in_memory_order = images if images.is_contiguous() else images.permute(0, 2, 3, 1)
    low, high = torch.aminmax(in_memory_order.detach())
    return low.item() > -_LARGEST and high.item() < _LARGEST


@cache
def _matrices(tile: int) -> tuple[Any, ...]:
    """Toom and Cook's construction: evaluate at the points and at infinity, then interpolate."""

    def powers(count: int) -> Any:
        rows = [[point**power for power in range(count)] for point in _POINTS[tile]]
        return np.array([*rows, [0] * (count - 1) + [1]], dtype=float)

    sides = (np.linalg.inv(powers(tile + 2)).T, powers(3), powers(tile).T)
    return tuple(np.kron(side, side).astype(np.float32) for side in sides)


def _transforms(tile: int) -> _Transforms:
    # Not kept as tensors, which would belong to the mode that was on when they were made.
    return _Transforms(*map(torch.from_numpy, _matrices(tile)))


class _NativeWinograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None, tile: int) -> Any:
        ctx.save_for_backward(images, weight)
        ctx.tile = tile
        return torch.ops.dlprof_winograd.convolve(images, weight, bias, tile)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        given, (*wanted, wants_bias, _) = (upstream, *ctx.saved_tensors), ctx.needs_input_grad
        own = torch.ops.dlprof_winograd.convolve_backward
        # Otherwise channels-last images would be made contiguous, and their gradient too.
        with without_subclasses():
            of_images, of_weight = _direct_gradients(ctx, *given) or own(*given, ctx.tile, *wanted)
        return of_images, of_weight, upstream.sum((0, 2, 3)) if wants_bias else None, None


def _direct_gradients(ctx: Any, upstream: Tensor, images: Tensor, weight: Tensor) -> Any:
    """Only for a second derivative or a batch of gradients."""
    if not (torch.is_grad_enabled() or is_batched_gradient(upstream)):
        return None
    geometry, wanted = (
        ((1, 1), (1, 1), (1, 1), False, (0, 0), 1),
        [*ctx.needs_input_grad[:2], False],
    )
    return torch.ops.aten.convolution_backward(upstream, images, weight, None, *geometry, wanted)[
        :2
    ]


class _Winograd(torch.autograd.Function):
    """From torch's operators. It keeps the transformed tensors for the backward pass."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, tile: int) -> Tensor:
        outputs, data, filters = _forward(images, weight, tile)
        wants_images, wants_weight, _ = ctx.needs_input_grad
        transformed = (data if wants_weight else None, filters if wants_images else None)
        ctx.save_for_backward(images, weight, *transformed)
        ctx.tile, ctx.was_contiguous = tile, images.is_contiguous()
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, data, filters = ctx.saved_tensors
        if direct := _direct_gradients(ctx, upstream, images, weight):
            return *direct, None
        products = _products_gradient(upstream, ctx.tile)
        of_images = of_weight = None
        if filters is not None:
            of_images = _images_gradient(products, filters, upstream.shape, ctx.tile)
            layout = torch.contiguous_format if ctx.was_contiguous else torch.channels_last
            of_images = of_images.contiguous(memory_format=layout)
        if data is not None:
            of_weight = torch.empty_like(weight).copy_(_weight_gradient(products, data, ctx.tile))
        return of_images, of_weight, None


def _forward(images: Tensor, weight: Tensor, tile: int) -> tuple[Tensor, Tensor, Tensor]:
    transforms = _transforms(tile)
    batch, channels, height, width = images.shape
    rows, columns, side = -(-height // tile), -(-width // tile), tile + 2
    margins = (0, 0, 1, columns * tile - width + 1, 1, rows * tile - height + 1)
    patches = _patches(functional.pad(images.permute(0, 2, 3, 1), margins), tile)
    data = (transforms.inputs @ patches.reshape(side**2, -1)).view(side**2, -1, channels)
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    filters = (transforms.weights @ taps).view(side**2, -1, channels)
    tiles = transforms.outputs @ torch.bmm(data, filters.transpose(1, 2)).view(side**2, -1)
    outputs = _channels_last(batch, weight.shape[0], rows * tile, columns * tile)
    _by_tile(outputs, tile).copy_(tiles.view(tile, tile, batch, rows, columns, -1))
    if outputs.shape[2:] != (height, width):
        outputs = outputs[..., :height, :width].clone(memory_format=torch.channels_last)
    return outputs, data, filters


def _products_gradient(upstream: Tensor, tile: int) -> Tensor:
    _, channels, height, width = upstream.shape
    if height % tile or width % tile:
        upstream = functional.pad(upstream, (0, -width % tile, 0, -height % tile))
    tiles = _by_tile(upstream, tile).reshape(tile**2, -1)
    return (_transforms(tile).outputs.T @ tiles).view((tile + 2) ** 2, -1, channels)


def _weight_gradient(products: Tensor, data: Tensor, tile: int) -> Tensor:
    of_filters = torch.bmm(products.transpose(1, 2), data).flatten(1)
    taps = _transforms(tile).weights.T @ of_filters
    return taps.view(3, 3, products.shape[2], -1).permute(2, 3, 0, 1)


def _images_gradient(products: Tensor, filters: Tensor, shape: Sequence[int], tile: int) -> Tensor:
    batch, _, height, width = shape
    rows, columns, side = -(-height // tile), -(-width // tile), tile + 2
    patches = _transforms(tile).inputs.T @ torch.bmm(products, filters).flatten(1)
    patches = patches.view(side, side, batch, rows, columns, -1)
    padded = patches.new_zeros(batch, rows * tile + 2, columns * tile + 2, filters.shape[2])
    places = _patches(padded, tile)
    # The patches overlap, so they are added in four parts within which none do.
    for down in (slice(tile), slice(tile, side)):
        for across in (slice(tile), slice(tile, side)):
            places[down, across].add_(patches[down, across])
    return padded[:, 1 : height + 1, 1 : width + 1].permute(0, 3, 1, 2)


def _channels_last(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, memory_format=torch.channels_last)


def _by_tile(images: Tensor, tile: int) -> Tensor:
    """A view as [row in tile, column in tile, batch, tile row, tile column, channel]."""
    tiled: Tensor = images.unflatten(3, (-1, tile)).unflatten(2, (-1, tile))
    return tiled.permute(3, 5, 0, 2, 4, 1)


def _patches(padded: Tensor, tile: int) -> Tensor:
    """The same for the overlapping input patches, from [batch, row, column, channel]."""
    return padded.unfold(1, tile + 2, tile).unfold(2, tile + 2, tile).permute(4, 5, 0, 1, 2, 3)
