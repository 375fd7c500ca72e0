"""Recipes for convolution and deconvolution, and for the reorders around them."""

from collections.abc import Sequence
from functools import partial

import torch

from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.analysis.library_costs import named_sizes
from dlprof_jupyter.projection.primitives import layouts, problems
from dlprof_jupyter.projection.primitives.tensors import (
    Attempts,
    Run,
    activation_of,
    convolve,
    dtype_of,
    filled,
    opaque,
)
from dlprof_jupyter.torch_compat.kernels import library_operator

_FEW_CHANNELS = 16


def convolution(call: LibraryCall) -> Attempts:
    channels_last = layouts.is_channels_last(problems.layouts_by_role(call)["src"])
    if call.direction == "forward" and call.post_ops:
        yield partial(_convolution, call, channels_last, fused=True)
    yield partial(_convolution, call, channels_last)
    # torch keeps small problems from oneDNN, unless the tensors are already oneDNN's.
    yield partial(_convolution, call, False, owned=True)


def reorder(call: LibraryCall) -> Attempts:
    shape, tags = problems.source_shape(call), problems.layouts_by_role(call)
    source, target, dtype = tags["src"], tags["dst"], dtype_of(call)
    if not (layouts.is_blocked(source) or layouts.is_blocked(target)):
        yield partial(_plain_reorder, call, *layouts.transposition(shape, source, target))
        return
    if layouts.family(source) in ("aBcdb", "aBcdeb"):
        yield lambda: opaque(shape, dtype, blocked=True).to_dense
    elif layouts.family(target) in ("aBcdb", "aBcdeb"):
        weight = [_FEW_CHANNELS, shape[1], *[1] * len(shape[2:])]
        yield lambda: partial(convolve, filled(shape, dtype), filled(weight, dtype))
    else:
        # The line does not say whether the first dimension counts groups.
        readings = [(1, shape)] if len(shape) < 6 else []
        if len(shape) > 4:
            readings.append((shape[0], [shape[0] * shape[1], *shape[2:]]))
        for groups, weight in readings:
            for style in ("plain", "channels last", "plain weights", "backward"):
                yield partial(_weight_reorder, weight, groups, dtype, style)


def _convolution(
    call: LibraryCall, channels_last: bool, *, fused: bool = False, owned: bool = False
) -> Run:
    sizes, dtype = named_sizes(call.problem), dtype_of(call)
    # torch itself runs one dimension as two.
    axes = problems.axes_of(call)
    axes = [problems.POINT] * (2 - len(axes)) + axes
    space, result_space, kernel, stride, dilation, padding = map(list, zip(*axes, strict=True))
    groups, transposed = sizes.get("g", 1), call.kind == "deconvolution"
    first, second = (sizes["ic"], sizes["oc"]) if transposed else (sizes["oc"], sizes["ic"])
    source = filled([sizes["mb"], sizes["ic"], *space], dtype, channels_last)
    source = source.to_mkldnn() if owned else source
    weight = filled([first, second // groups, *kernel], dtype, channels_last)
    bias = filled([sizes["oc"]], dtype) if "bia" in problems.types_by_role(call) else None
    extra = [_output_padding(axis) if transposed else 0 for axis in axes]
    geometry = (stride, padding, dilation, transposed, extra, groups)
    result = partial(filled, [sizes["mb"], sizes["oc"], *result_space], dtype, channels_last)

    if call.direction != "forward":
        of_data = call.direction == "backward_data"
        wanted = [of_data, not of_data, not of_data and bias is not None]
        gradient = result().to_mkldnn() if owned else result()
        tensors = (gradient, source, weight, [sizes["oc"]])
        return partial(torch.ops.aten.convolution_backward, *tensors, *geometry, wanted)
    operands, window = (source, weight, bias), (stride, dilation, groups)
    activation = activation_of(call)
    if transposed and (fused or owned):
        deconvolve = library_operator("deconvolution")
        dense = (source.to_dense(), weight, bias)
        return partial(deconvolve, *dense, padding, extra, *window, *activation)
    if transposed:
        return partial(torch.ops.aten.convolution, *operands, *geometry)
    if not fused:
        return partial(torch.mkldnn_convolution, *operands, padding, *window)
    addition = (weight, bias, padding, *window, "add", None, *_optional(activation))
    if "sum" in problems.post_op_names(call):
        return partial(library_operator("convolution_add_"), result(), source, *addition)
    if "binary_add" in problems.post_op_names(call):
        return partial(library_operator("convolution_add"), source, result(), *addition)
    return partial(library_operator("convolution"), *operands, padding, *window, *activation)


def _optional(activation: tuple[str, list[float], str]) -> tuple[str | None, list[float], None]:
    """After an addition, torch can fuse only ReLU."""
    return "relu" if activation[0] == "relu" else None, [], None


def _output_padding(axis: problems.Axis) -> int:
    reach = (axis.source - 1) * axis.stride + axis.dilation * (axis.kernel - 1) + 1
    return axis.result - reach + 2 * axis.padding


def _plain_reorder(call: LibraryCall, sizes: Sequence[int], order: Sequence[int]) -> Run:
    moved = [place for place, dimension in enumerate(order) if place != dimension]
    if moved:
        # A permutation that is not one swap then prints another problem, and is turned down.
        return partial(opaque(sizes, dtype_of(call)).transpose, moved[0], moved[-1])
    source = filled(problems.source_shape(call), dtype_of(call))
    return partial(source.to_mkldnn, dtype_of(call, "dst"))


def _weight_reorder(shape: Sequence[int], groups: int, dtype: torch.dtype, style: str) -> Run:
    """Within a convolution that has a single output position."""
    source = filled([1, shape[1] * groups, *shape[2:]], dtype, style != "plain")
    weight = filled(shape, dtype, style == "channels last")
    ones, zeros = [1] * len(shape[2:]), [0] * len(shape[2:])
    if style == "plain weights":
        pack = library_operator("pack_filters")
        return partial(pack, weight, zeros, ones, ones, groups, list(source.shape))
    if style != "backward":
        return partial(convolve, source, weight, groups)
    tensors = (opaque([1, shape[0], *ones], dtype), source.to_mkldnn(), weight, None)
    geometry = (ones, zeros, ones, False, zeros, groups)
    return partial(torch.ops.aten.convolution_backward, *tensors, *geometry, [True, True, False])
