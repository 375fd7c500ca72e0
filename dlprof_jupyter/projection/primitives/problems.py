"""What a logged call computes, in a form that is the same for every generation of log.

Any of these may raise one of `library_costs.UNREADABLE` on a line that makes no sense.
"""

import re
from collections.abc import Hashable
from math import prod
from typing import NamedTuple

from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.analysis.library_costs import (
    base_kind,
    matmul_sizes,
    named_sizes,
    tensor_shapes,
)
from dlprof_jupyter.base.dtypes import item_bytes
from dlprof_jupyter.projection.primitives import layouts

WINDOWED = ("convolution", "deconvolution", "pooling")
_ROLES = {"data": "src", "src_layer": "src", "weights": "wei", "bias": "bia"}
_WIDEST_BLOCK = 16
# A tensor, the library's reordered copy of it, and both again for the recipe being tried.
_COPIES = 4


class Axis(NamedTuple):
    source: int
    result: int
    kernel: int
    stride: int
    dilation: int
    """As torch counts it, from one."""
    padding: int


POINT = Axis(1, 1, 1, 1, 1, 0)


def axes_of(call: LibraryCall) -> list[Axis]:
    sizes = named_sizes(call.problem)
    if not sizes.keys() & {"ih", "iw"}:
        raise ValueError(f"{call.problem} has no spatial size")
    return [
        Axis(
            sizes[f"i{axis}"],
            sizes[f"o{axis}"],
            sizes[f"k{axis}"],
            sizes.get(f"s{axis}", 1),
            sizes.get(f"d{axis}", 0) + 1,
            sizes.get(f"p{axis}", 0),
        )
        for axis in "dhw"
        if f"i{axis}" in sizes
    ]


def source_shape(call: LibraryCall) -> list[int]:
    if call.problem[:1].isdigit():
        return tensor_shapes(call.problem)[0]
    sizes = named_sizes(call.problem)
    return [sizes["mb"], sizes["ic"], *(sizes[f"i{a}"] for a in "dhw" if f"i{a}" in sizes)]


def matmul_shapes(call: LibraryCall) -> list[list[int]]:
    if call.problem[:1].isdigit():
        return tensor_shapes(call.problem)[:2]
    sizes = named_sizes(call.problem)
    batch = [sizes["b"]] if "b" in sizes else []
    return [[*batch, sizes["m"], sizes["k"]], [*batch, sizes["k"], sizes["n"]]]


def setting(call: LibraryCall, name: str) -> str:
    match = re.search(rf"\b{name}:(\S*)", call.auxiliary)
    return match[1] if match else ""


def algorithm(call: LibraryCall) -> str:
    name = setting(call, "alg").removeprefix(f"{base_kind(call.kind)}_")
    return {"softmax": "accurate", "logsoftmax": "log", "gelu": "gelu_tanh"}.get(name, name)


def uses_given_statistics(call: LibraryCall) -> bool:
    flags = setting(call, "flags")
    return bool(int(flags) & 1) if flags.isdigit() else "G" in flags


def post_op_names(call: LibraryCall) -> list[str]:
    return [one.partition(":")[0] for one in call.post_ops.split("+") if one]


def types_by_role(call: LibraryCall) -> dict[str, str]:
    """The earliest logs name no type, and ran in f32."""
    return {_role(one.name): one.dtype or "f32" for one in reversed(call.operands)}


def layouts_by_role(call: LibraryCall) -> dict[str, str]:
    return {_role(one.name): layouts.as_tag(one.layout) for one in reversed(call.operands)}


def identity(call: LibraryCall) -> Hashable:
    """Equal for two calls only if the time of one may stand for the other."""
    if call.library == "mkl":
        return call.implementation, call.problem
    kind = base_kind(call.kind)
    return kind, call.direction, types_by_role(call)["src"], _work(call, kind)


def differences(logged: LibraryCall, replayed: LibraryCall) -> dict[str, tuple[str, str]]:
    """How two calls of one identity differ: the logged and the replayed value of each aspect."""
    theirs, ours = _aspects(logged), _aspects(replayed)
    return {
        name: (value, ours[name])
        for name, value in theirs.items()
        if ours.get(name, value) != value
    }


def needed_bytes(call: LibraryCall) -> float:
    """A generous bound on the memory that a replay takes."""
    if call.library == "mkl":
        m, n, k = (named_sizes(call.problem).get(name, 1) for name in "mnk")
        return 2 * item_bytes(call.dtype or "c128") * (m * k + k * n + m * n)
    widest = max(item_bytes(name) for name in ("f32", *types_by_role(call).values()))
    return _COPIES * widest * _elements_held(call, base_kind(call.kind))


def _role(operand: str) -> str:
    name = operand.removeprefix("diff_")
    return _ROLES.get(name, name)


def _work(call: LibraryCall, kind: str) -> Hashable:
    sizes = named_sizes(call.problem)
    if kind in WINDOWED:
        axes = tuple(axis for axis in axes_of(call) if axis != POINT)
        method = algorithm(call) if kind == "pooling" else None
        return sizes["mb"], sizes.get("g", 1), sizes["ic"], sizes.get("oc"), axes, method
    match kind:
        case "reorder":
            tags = layouts_by_role(call)
            movement = layouts.movement(source_shape(call), tags["src"], tags["dst"])
            return movement, types_by_role(call)["dst"]
        case "inner_product":
            return sizes["mb"], prod(source_shape(call)[1:]), sizes["oc"]
        case "matmul":
            return tuple((prod(shape[:-2]), *shape[-2:]) for shape in matmul_shapes(call))
        case "rnn":
            sizes.setdefault("dhc", sizes["dic"])
            return frozenset(sizes.items()), algorithm(call), setting(call, "direction")
        case "batch_normalization":
            return *source_shape(call), uses_given_statistics(call)
        case "binary" | "prelu":
            return *map(tuple, tensor_shapes(call.problem)[:2]), algorithm(call)
        case "sum":
            return *source_shape(call), sum(one.name == "src" for one in call.operands)
    return *source_shape(call), algorithm(call), setting(call, "axis")


def _aspects(call: LibraryCall) -> dict[str, str]:
    if call.library == "mkl":
        return {"transposition": setting(call, "trans")}
    kind, tags = base_kind(call.kind), layouts_by_role(call)
    others = re.findall(r"attr-(?!post-ops|scratchpad)([a-z-]+)", call.attributes)
    aspects = {
        "post-ops": "+".join(post_op_names(call)) or "none",
        "attributes": "+".join(others) or "none",
        **{f"{role} type": name for role, name in types_by_role(call).items()},
    }
    if kind != "reorder" or any(map(layouts.is_blocked, tags.values())):
        aspects |= {
            f"{role} layout": tag for role, tag in tags.items() if role != "bia" and tag != "any"
        }
    if kind == "reorder":
        aspects["strides"] = "gapped" if re.search(r":\d+x\d", call.descriptors) else "dense"
    if kind in ("convolution", "deconvolution", "inner_product", "matmul"):
        aspects["bias"] = "present" if "bia" in tags else "none"
    if kind in ("pooling", "batch_normalization", "rnn"):
        aspects["pass"] = call.propagation
    if kind == "convolution":
        aspects["algorithm"] = "winograd" if "winograd" in call.auxiliary else "direct"
    if kind == "eltwise" and algorithm(call) == "relu":
        aspects["slope"] = setting(call, "alpha") or "0"
    return aspects


def _elements_held(call: LibraryCall, kind: str) -> int:
    sizes = named_sizes(call.problem)
    if kind in WINDOWED:
        axes, groups = axes_of(call), sizes.get("g", 1)
        inputs, outputs = _padded(sizes["ic"]), _padded(sizes.get("oc", sizes["ic"]))
        source = inputs * prod(axis.source + 2 * abs(axis.padding) for axis in axes)
        # From the source too: the stated result of a damaged line need not be the true one.
        reach = prod(
            max(axis.result, axis.source * axis.stride + axis.kernel * axis.dilation)
            if kind == "deconvolution"
            else max(axis.result, (axis.source + 2 * axis.padding) // axis.stride)
            for axis in axes
        )
        weights = 0 if kind == "pooling" else inputs * outputs // groups
        return sizes["mb"] * (source + outputs * reach) + weights * prod(a.kernel for a in axes)
    if kind == "matmul":
        return sum(matmul_sizes(call))
    if kind == "inner_product":
        batch, width = sizes["mb"], prod(source_shape(call)[1:])
        return batch * width + (batch + width) * _padded(sizes["oc"])
    if kind == "rnn":
        width = max(size for name, size in sizes.items() if name.endswith("c"))
        return 16 * sizes["l"] * width * (width + sizes["t"] * sizes["mb"])
    if not any(map(layouts.is_blocked, layouts_by_role(call).values())):
        shapes = tensor_shapes(call.problem) if call.problem[:1].isdigit() else [source_shape(call)]
        return max(2, len(call.operands)) * prod(map(max, zip(*shapes, strict=True)))
    first, channels, *rest = source_shape(call)
    with_first_padded = _padded(first) * channels if first > 1 else 0
    return 2 * max(first * _padded(channels), with_first_padded) * prod(rest)


def _padded(channels: int) -> int:
    return -(-channels // _WIDEST_BLOCK) * _WIDEST_BLOCK
