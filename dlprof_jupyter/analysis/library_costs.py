"""FLOPs and bytes of a oneDNN or MKL call, from its problem text. NaN where it does not say."""

import re
from collections.abc import Callable
from itertools import zip_longest
from math import log2, nan, prod

from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.analysis.traffic import dense, traffic
from dlprof_jupyter.base.dtypes import find_dtype

_PAIRS = re.compile(r"([a-z]+)(-?\d+)")
UNREADABLE = (KeyError, IndexError, ValueError, ZeroDivisionError, OverflowError)


def call_flops(call: LibraryCall) -> float:
    formula = _mkl_flops if call.library == "mkl" else _FLOPS.get(base_kind(call.kind))
    return _evaluate(formula, call)


def call_bytes(call: LibraryCall) -> float:
    return _evaluate(_mkl_bytes if call.library == "mkl" else _onednn_bytes, call)


def base_kind(kind: str) -> str:
    return kind.removesuffix("_v2")


def gemm_sizes(call: LibraryCall) -> tuple[int, int, int] | None:
    """An MKL product's (m, n, k) as printed, which is column-major."""
    keys = named_sizes(call.problem)
    return (keys["m"], keys["n"], keys["k"]) if {"m", "n", "k"} <= keys.keys() else None


def _evaluate(formula: Callable[[LibraryCall], float] | None, call: LibraryCall) -> float:
    try:
        return float(formula(call)) if formula else nan
    except UNREADABLE:
        return nan


def named_sizes(problem: str) -> dict[str, int]:
    return {key: int(value) for key, value in _PAIRS.findall(problem) if len(value) < 20}


def tensor_shapes(problem: str) -> list[list[int]]:
    return [[int(size) for size in dims.split("x")] for dims in re.split(r"[: ]", problem.strip())]


def _spatial(keys: dict[str, int], letter: str) -> int:
    return prod(keys.get(letter + axis, 1) for axis in "dhw")


def _broadcast(*shapes: list[int]) -> int:
    return prod(map(max, zip_longest(*map(reversed, shapes), fillvalue=1)))


def source_elements(call: LibraryCall) -> int:
    if call.problem[:1].isdigit():
        return prod(tensor_shapes(call.problem)[0])
    keys = named_sizes(call.problem)
    return keys["x"] if "x" in keys else keys["mb"] * keys["ic"] * _spatial(keys, "i")


def _per_element(flops: int) -> Callable[[LibraryCall], float]:
    return lambda call: flops * source_elements(call)


def _weights(keys: dict[str, int]) -> int:
    return keys["oc"] * keys["ic"] // keys.get("g", 1) * _spatial(keys, "k")


def _convolution(call: LibraryCall) -> float:
    keys = named_sizes(call.problem)
    positions = _spatial(keys, "i" if call.kind == "deconvolution" else "o")
    return 2 * keys["mb"] * positions * _weights(keys)


def _inner_product(call: LibraryCall) -> float:
    return 2 * source_elements(call) * named_sizes(call.problem)["oc"]


def matmul_sizes(call: LibraryCall) -> tuple[int, int, int]:
    """Elements of the two inputs and of the result."""
    if not call.problem[:1].isdigit():
        keys = named_sizes(call.problem)
        batch, m, n, k = keys.get("b", 1), keys["m"], keys["n"], keys["k"]
        return batch * m * k, batch * k * n, batch * m * n
    left, right = tensor_shapes(call.problem)[:2]
    return prod(left), prod(right), _broadcast(left[:-2], right[:-2]) * left[-2] * right[-1]


def _matmul(call: LibraryCall) -> float:
    keyed = not call.problem[:1].isdigit()
    depth = named_sizes(call.problem)["k"] if keyed else tensor_shapes(call.problem)[0][-1]
    return 2 * matmul_sizes(call)[2] * depth


def _brgemm(call: LibraryCall) -> float:
    batch = re.search(r"bs:(\d+)", call.auxiliary)
    return _matmul(call) * (int(batch[1]) if batch else 1)


def _attention(call: LibraryCall) -> float:
    query, key, value = tensor_shapes(call.problem)[:3]
    return 2 * prod(query[:-1]) * key[-1] * (query[-1] + value[-1])


def _rnn(call: LibraryCall) -> float:
    keys = named_sizes(call.problem)
    hidden = keys["dhc"] if "dhc" in keys else keys["dic"]
    gates = 4 if "lstm" in call.auxiliary else 3 if "gru" in call.auxiliary else 1
    cell = 2 * gates * hidden * (keys["sic"] + keys["slc"])
    if "dhc" in keys and keys.get("dic", hidden) != hidden:
        cell += 2 * hidden * keys["dic"]
    directions = 2 if "bidirectional" in call.auxiliary else 1
    passes = 2 if call.propagation.startswith("backward") else 1
    return passes * directions * keys["l"] * keys["t"] * keys["mb"] * cell


def _pooling(call: LibraryCall) -> float:
    keys = named_sizes(call.problem)
    return keys["mb"] * keys["ic"] * _spatial(keys, "o") * _spatial(keys, "k")


def _batch_normalization(call: LibraryCall) -> float:
    flags = call.auxiliary.partition("flags:")[2].strip()
    given_statistics = int(flags) & 1 if flags.isdigit() else "G" in flags
    return (2 if given_statistics else 5) * source_elements(call)


def _resampling(call: LibraryCall) -> float:
    if "nearest" in call.auxiliary:
        return 0
    if call.problem[:1].isdigit():
        result = tensor_shapes(call.problem)[1]
        return 2 * (1 << len(result[2:])) * prod(result)
    keys = named_sizes(call.problem)
    axes = sum("o" + axis in keys for axis in "dhw")
    return 2 * (1 << axes) * keys["mb"] * keys["ic"] * _spatial(keys, "o")


def _sum(call: LibraryCall) -> float:
    stated = re.search(r"num:(\d+)", call.auxiliary)
    inputs = int(stated[1]) if stated else sum(one.name == "src" for one in call.operands)
    return (inputs - 1) * source_elements(call) if inputs else nan


_FLOPS: dict[str, Callable[[LibraryCall], float]] = {
    **dict.fromkeys(("convolution", "deconvolution"), _convolution),
    **dict.fromkeys(("matmul", "gemm", "gemm_api"), _matmul),
    **dict.fromkeys(("eltwise", "prelu", "reduction"), _per_element(1)),
    **dict.fromkeys(("group_normalization", "layer_normalization"), _per_element(5)),
    **dict.fromkeys(("softmax", "logsoftmax"), _per_element(5)),
    **dict.fromkeys(("reorder", "concat", "shuffle", "transform", "zero_pad"), lambda _: 0),
    "inner_product": _inner_product,
    "gated_mlp": lambda call: 3 * _inner_product(call),
    "brgemm": _brgemm,
    "sdpa": _attention,
    "rnn": _rnn,
    "pooling": _pooling,
    "batch_normalization": _batch_normalization,
    "lrn": lambda call: (2 * named_sizes(call.problem)["ls"] + 3) * source_elements(call),
    "binary": lambda call: _broadcast(*tensor_shapes(call.problem)),
    "resampling": _resampling,
    "sum": _sum,
}

_ONE_SHAPE = {
    "reorder",
    "eltwise",
    "softmax",
    "logsoftmax",
    "shuffle",
    "lrn",
    "batch_normalization",
    "layer_normalization",
    "group_normalization",
}


def _onednn_bytes(call: LibraryCall) -> float:
    kind, keys = base_kind(call.kind), named_sizes(call.problem)
    types = {one.name.removeprefix("diff_"): one.dtype for one in call.operands}
    source = types["src"] if "src" in types else types["data"]
    if kind in _ONE_SHAPE:
        elements = source_elements(call), 0, source_elements(call)
    elif kind in ("matmul", "gemm", "gemm_api"):
        elements = matmul_sizes(call)
    elif kind in ("convolution", "deconvolution", "inner_product", "pooling"):
        read = source_elements(call)
        if kind == "inner_product":
            weights = read // keys["mb"] * keys["oc"]
        else:
            weights = 0 if kind == "pooling" else _weights(keys)
        elements = read, weights, keys["mb"] * keys.get("oc", keys["ic"]) * _spatial(keys, "o")
    else:
        return nan
    return _bytes(elements, [source, types.get("wei", source), types.get("dst", source)])


def _bytes(elements: tuple[int, int, int], types: list[str | None]) -> float:
    """Of the source, the weights and the result."""
    if not all(map(find_dtype, types)):
        return nan
    *inputs, result = (dense([n], str(dtype)) for n, dtype in zip(elements, types, strict=True))
    return traffic("", inputs, [result]).total


def _mkl_flops(call: LibraryCall) -> float:
    if call.kind == "fft":
        match = re.match(r"[sd]([cr])\w\w([\dx]+)(?::[\d:]+)?(?:\*(\d+))?(?:$|:)", call.problem)
        if not match:
            return nan
        points = prod(tensor_shapes(match[2])[0])
        return (5 if match[1] == "c" else 2.5) * points * log2(points) * int(match[3] or 1)
    if "pack" in call.kind:
        return 0
    keys = named_sizes(call.problem)
    if not keys or not call.kind.startswith(("gemm", "gemv", "dot")):
        return nan
    return (8 if call.dtype in ("c64", "c128") else 2) * prod(keys.values())


def _mkl_bytes(call: LibraryCall) -> float:
    if not call.kind.startswith("gemm") or "pack" in call.kind:
        return nan
    # A routine of mixed types names all three, as GEMM_S8U8S32 does.
    mixed = re.findall(r"BF16|[FSU](?:8|16|32)", call.implementation.partition("_")[2])
    types = [name.lower() for name in mixed] if len(mixed) == 3 else [call.dtype] * 3
    return _bytes(matmul_sizes(call), [*types])
