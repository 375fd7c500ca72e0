"""FLOPs and bytes of ATen operators, from their inputs. A multiply-add is two FLOPs."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from math import nan, prod
from typing import Any, NamedTuple

from dlprof_jupyter.analysis.traffic import TensorSpec, dense, traffic
from dlprof_jupyter.base.dtypes import find_dtype

PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::_addmm_activation")

Shapes = Sequence[Any]
Values = Sequence[Any]
# FLOPs, and elements written.
Formula = Callable[[Shapes, Values], tuple[int, int]]


class Cost(NamedTuple):
    flops: float
    bytes: float
    heavy: bool
    """A product, convolution, attention or recurrence, as opposed to a pass over memory."""


def operator_cost(
    name: str, shapes: Shapes, dtypes: Sequence[str], values: Values, strides: Shapes = ()
) -> Cost | None:
    """The cost of one call, or None where there is no formula or the inputs were not recorded."""
    short = name.removeprefix("aten::")
    formula = _HEAVY.get(short) or _LIGHT.get(short) or _LIGHT.get(short.removesuffix("_"))
    if formula is None or not shapes or _has_sparse_input(short, shapes, dtypes, strides):
        return None
    if sum(find_dtype(dtype) is not None for dtype in dtypes) > _INPUTS.get(short, len(dtypes)):
        # The last is `out`, which is not read, and may yet have to be resized.
        shapes = shapes[:-1]
    try:
        flops, written = formula(shapes, values)
        moved = _bytes(short, _tensors(shapes, dtypes, strides), written)
        cost = Cost(float(flops), moved, short in _HEAVY)
    except (LookupError, TypeError, ValueError, ZeroDivisionError, OverflowError):
        return None
    return cost if cost.flops >= 0 else None


def needs_values(name: str) -> bool:
    """Whether the formula reads non-tensor arguments, which are slow to fetch."""
    return "conv" in name or "rnn" in name


def _has_sparse_input(name: str, shapes: Shapes, dtypes: Sequence[str], strides: Shapes) -> bool:
    """Its shape says nothing of its work. It has no strides, but nor do oneDNN's own tensors."""
    inputs = zip(shapes, dtypes, strides, strict=False)
    is_unstrided = any(shape and find_dtype(dtype) and not steps for shape, dtype, steps in inputs)
    return is_unstrided and "mkldnn" not in name and "conv" not in name


def _tensors(shapes: Shapes, dtypes: Sequence[str], strides: Shapes) -> list[TensorSpec]:
    tensors = []
    for place, (shape, spelling) in enumerate(zip(shapes, dtypes, strict=False)):
        if dtype := find_dtype(spelling):
            steps = strides[place] if place < len(strides) else ()
            if len(steps) == len(shape):
                tensors.append(TensorSpec(tuple(shape), tuple(steps), dtype.name))
            else:
                tensors.append(dense(shape, dtype.name))
    return tensors


def _bytes(name: str, tensors: list[TensorSpec], written: int) -> float:
    if not tensors:
        return nan
    dtype = "int32" if name == "_int_mm" else max(tensors, key=_promotion_order).dtype
    return float(traffic(name, tensors, [dense([written], dtype)]).total)


def _promotion_order(tensor: TensorSpec) -> tuple[bool, bool, int, float]:
    """The profiler records no outputs. The greatest input gives them its type."""
    is_floating = "float" in tensor.dtype or "complex" in tensor.dtype
    return is_floating, tensor.dtype != "bool", prod(tensor.shape), tensor.item_bytes


def _product(first: int) -> Formula:
    def formula(shapes: Shapes, _: Values) -> tuple[int, int]:
        left, right = shapes[first], shapes[first + 1]
        columns = right[-1] if len(right) > 1 else 1
        return 2 * prod(left) * columns, prod(left[:-1]) * columns

    return formula


def _linear(shapes: Shapes, _: Values) -> tuple[int, int]:
    # Fused with an addition, it has five arguments, and the other term comes before the weight.
    source, outputs = shapes[0], shapes[2 if len(shapes) == 5 else 1][0]
    return 2 * prod(source) * outputs, prod(source[:-1]) * outputs


def _convolution(stride: int, padding: int, dilation: int | None) -> Formula:
    """The arguments say at which position each setting is passed."""

    def formula(shapes: Shapes, values: Values) -> tuple[int, int]:
        source, weight = shapes[0], shapes[1]

        def setting(position: int | None, axis: int) -> int:
            if position is None:
                return 1
            return int(values[position][min(axis, len(values[position]) - 1)])

        written = source[0] * weight[0]
        for axis, (size, taps) in enumerate(zip(source[2:], weight[2:], strict=True)):
            reach = setting(dilation, axis) * (taps - 1) + 1
            written *= (size + 2 * setting(padding, axis) - reach) // setting(stride, axis) + 1
        return 2 * written * prod(weight[1:]), written

    return formula


def _any_convolution(shapes: Shapes, values: Values) -> tuple[int, int]:
    if not values[6]:
        return _convolution(3, 4, 5)(shapes, values)
    source, weight = shapes[0], shapes[1]
    axes = zip(source[2:], weight[2:], *values[3:6], values[7], strict=True)
    sizes = [(n - 1) * s - 2 * p + d * (k - 1) + extra + 1 for n, k, s, p, d, extra in axes]
    return 2 * prod(source) * prod(weight[1:]), source[0] * weight[1] * values[8] * prod(sizes)


def _convolution_backward(shapes: Shapes, values: Values) -> tuple[int, int]:
    gradient, source, weight = shapes[:3]
    for_source, for_weight = values[10][:2]
    one_pass = 2 * prod(source if values[7] else gradient) * prod(weight[1:])
    written = for_source * prod(source) + for_weight * prod(weight)
    return (for_source + for_weight) * one_pass, written


def _attention(shapes: Shapes, _: Values) -> tuple[int, int]:
    query, key, value = shapes[:3]
    rows = prod(query[:-1])
    return 2 * rows * key[-2] * (query[-1] + value[-1]), rows * value[-1]


def _attention_backward(shapes: Shapes, _: Values) -> tuple[int, int]:
    query, key, value = shapes[1:4]
    # Four products for the gradients, and the scores computed again.
    flops = 2 * prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])
    return flops, prod(query) + prod(key) + prod(value)


def _recurrence(passes: int) -> Formula:
    def formula(shapes: Shapes, _: Values) -> tuple[int, int]:
        source, input_weight, hidden_weight = shapes[:3]
        tokens, weights = prod(source[:-1]), prod(input_weight) + prod(hidden_weight)
        written = tokens * hidden_weight[-1] if passes == 1 else prod(source) + weights
        return 2 * passes * tokens * weights, written

    return formula


def _elementwise(flops_each: int, tensors: int = 3) -> Formula:
    def formula(shapes: Shapes, _: Values) -> tuple[int, int]:
        axes = zip_longest(*(reversed(shape) for shape in shapes[:tensors]), fillvalue=1)
        count = prod(0 if 0 in sizes else max(sizes) for sizes in axes)
        return flops_each * count, count

    return formula


def _reduction(shapes: Shapes, _: Values) -> tuple[int, int]:
    return prod(shapes[0]), 0


_HEAVY: dict[str, Formula] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm"), _product(0)),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_"), _product(1)),
    **dict.fromkeys(("addmv", "addmv_", "addbmm"), _product(1)),
    **dict.fromkeys(("mkldnn_linear", "mkldnn::_linear_pointwise"), _linear),
    "_weight_int8pack_mm": _linear,
    "_convolution": _any_convolution,
    "mkldnn_convolution": _convolution(4, 3, 5),
    "mkldnn::_convolution_pointwise": _convolution(4, 3, 5),
    "_slow_conv2d_forward": _convolution(4, 5, None),
    "convolution_backward": _convolution_backward,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "_scaled_dot_product_flash_attention": _attention,
    "_scaled_dot_product_flash_attention_backward": _attention_backward,
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
    "mkldnn_rnn_layer": _recurrence(1),
    "mkldnn_rnn_layer_backward": _recurrence(2),
}

_ONE_FLOP = """abs add clamp clamp_max clamp_min cos div elu elu_backward erf exp gelu gelu_backward
    hardsigmoid hardswish hardswish_backward hardtanh hardtanh_backward leaky_relu
    leaky_relu_backward log log1p maximum minimum mul neg pow reciprocal rsqrt sigmoid
    sigmoid_backward silu silu_backward sin sqrt sub tanh tanh_backward threshold_backward"""
_NORMALISING = """_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data
    native_batch_norm native_batch_norm_backward native_group_norm native_group_norm_backward
    native_layer_norm native_layer_norm_backward"""

# These counts are conventions: such operators are limited by memory, so bytes say more.
_LIGHT: dict[str, Formula] = {
    **dict.fromkeys(_ONE_FLOP.split(), _elementwise(1)),
    **dict.fromkeys(("addcdiv", "addcmul", "lerp"), _elementwise(3)),
    **dict.fromkeys(_NORMALISING.split(), _elementwise(5, tensors=1)),
    **dict.fromkeys(("copy_", "fill_"), _elementwise(0, tensors=1)),
    **dict.fromkeys(("where", "masked_fill"), _elementwise(0)),
    "sum": _reduction,
}

_UNARY = """abs cos elu erf exp gelu hardsigmoid hardswish hardtanh leaky_relu log log1p neg
    reciprocal rsqrt sigmoid silu sin sqrt tanh _softmax _log_softmax"""
_BINARY = """add div maximum minimum mul sub mm bmm mv dot _int_mm elu_backward gelu_backward
    hardtanh_backward leaky_relu_backward sigmoid_backward silu_backward tanh_backward
    threshold_backward"""
# How many tensors each reads.
_INPUTS = {
    **dict.fromkeys(_UNARY.split(), 1),
    **dict.fromkeys(_BINARY.split(), 2),
    **dict.fromkeys(("addmm", "addmv", "baddbmm", "addcdiv", "addcmul", "where"), 3),
}
