"""How to make torch issue each kind of oneDNN or MKL call."""

from collections.abc import Callable
from functools import partial
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.analysis.library_costs import named_sizes, tensor_shapes
from dlprof_jupyter.projection.primitives import layouts, problems
from dlprof_jupyter.projection.primitives.convolutions import convolution, reorder
from dlprof_jupyter.projection.primitives.tensors import (
    TORCH_DTYPES,
    Attempts,
    Run,
    activation_of,
    dtype_of,
    filled,
    opaque,
    pass_of,
)
from dlprof_jupyter.torch_compat.kernels import int8_product, library_operator

_ELEMENTWISE: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu_erf": functional.gelu,
    "tanh": torch.tanh,
    "logistic": torch.sigmoid,
}


def _on_source(call: LibraryCall, function: Callable[..., Tensor], *others: list[int]) -> Attempts:
    """With the logged source, and further inputs of the given shapes."""

    def prepare(blocked: bool) -> Run:
        source = opaque(problems.source_shape(call), dtype_of(call), blocked)
        return pass_of(call, function, source, *(filled(one, dtype_of(call)) for one in others))

    if layouts.is_blocked(problems.layouts_by_role(call)["src"]):
        yield partial(prepare, True)
    yield partial(prepare, False)


def _eltwise(call: LibraryCall) -> Attempts:
    if function := _ELEMENTWISE.get(problems.algorithm(call)):
        yield from _on_source(call, function)


def _softmax(call: LibraryCall) -> Attempts:
    if problems.algorithm(call) == "accurate" and call.direction == "forward":
        yield from _on_source(call, partial(torch.softmax, dim=int(problems.setting(call, "axis"))))


def _prelu(call: LibraryCall) -> Attempts:
    return _on_source(call, torch.prelu, [prod(tensor_shapes(call.problem)[1])])


def _pooling(call: LibraryCall) -> Attempts:
    _, _, kernel, stride, _, padding = zip(*problems.axes_of(call), strict=True)
    method = problems.algorithm(call)
    options = {} if method == "max" else {"count_include_pad": "include" in method}
    if pool := getattr(functional, f"{method[:3]}_pool{len(kernel)}d", None):
        window = partial(pool, kernel_size=kernel, stride=stride, padding=padding, **options)
        for ceil_mode in (False, True):
            yield from _on_source(call, partial(window, ceil_mode=ceil_mode))


def _batch_normalization(call: LibraryCall) -> Attempts:
    channels = problems.source_shape(call)[1]

    def normalise(source: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        training = not problems.uses_given_statistics(call)
        mean, variance = torch.zeros(channels), torch.ones(channels)
        if not training:
            weight, bias, mean, variance = (t.to_mkldnn() for t in (weight, bias, mean, variance))
        return torch.batch_norm(source, weight, bias, mean, variance, training, 0.1, 1e-5, False)

    return _on_source(call, normalise, [channels], [channels])


def _pairwise(function: Callable[[Tensor, Tensor], Tensor], call: LibraryCall) -> Attempts:
    shape = problems.source_shape(call)
    yield lambda: partial(function, opaque(shape, dtype_of(call)), opaque(shape, dtype_of(call)))


def _inner_product(call: LibraryCall) -> Attempts:
    batch, *features = problems.source_shape(call)
    inputs, outputs, dtype = prod(features), named_sizes(call.problem)["oc"], dtype_of(call)
    has_bias, aten = "bia" in problems.types_by_role(call), torch.ops.aten

    def prepare() -> Run:
        source, weight = filled([batch, inputs], dtype), filled([outputs, inputs], dtype)
        if call.direction == "forward":
            bias = filled([outputs], dtype) if has_bias else None
            linear = library_operator("linear")
            return partial(linear, source, weight, bias, *activation_of(call))
        gradient, weight = opaque([batch, outputs], dtype), weight.float()
        if call.direction == "backward_data":
            return partial(aten.mkldnn_linear_backward_input, source.shape, gradient, weight)
        arguments = (gradient, source.to_mkldnn(), weight, has_bias)
        return partial(aten.mkldnn_linear_backward_weights, *arguments)

    yield prepare


def _matmul(call: LibraryCall) -> Attempts:
    """torch gives oneDNN the products of narrow types, and those of f32 only on some processors."""
    tags = problems.layouts_by_role(call)

    def prepare() -> Run:
        left, right = (
            _matrix(shape, dtype_of(call, role), tags[role][-1:] < tags[role][-2:-1])
            for role, shape in zip(("src", "wei"), problems.matmul_shapes(call), strict=True)
        )
        return partial(torch.matmul if left.is_floating_point() else int8_product, left, right)

    yield prepare


def _rnn(call: LibraryCall) -> Attempts:
    sizes = named_sizes(call.problem)

    def prepare() -> Run:
        both_ways = problems.setting(call, "direction").endswith("right2left")
        layer = torch.nn.LSTM(sizes["slc"], sizes["sic"], bidirectional=both_ways)
        source = filled([sizes["t"], sizes["mb"], sizes["slc"]], dtype_of(call))
        run = pass_of(call, lambda steps: layer.to(source.dtype)(steps)[0], source)
        return torch.no_grad()(run) if call.propagation == "forward_inference" else run

    if problems.algorithm(call) == "vanilla_lstm" and sizes["l"] == 1:
        yield prepare


def _blas(call: LibraryCall) -> Attempts:
    """MKL is column-major, so torch's matrices are the transposes of those in the line."""
    sizes, dtype = named_sizes(call.problem), TORCH_DTYPES[call.dtype or ""]
    flipped = [letter != "N" for letter in problems.setting(call, "trans")]

    def prepare() -> Run:
        n = sizes["n"]
        if call.kind == "dot":
            return partial(torch.dot, filled([n], dtype), filled([n], dtype))
        m = sizes["m"]
        if call.kind == "gemv":
            matrix = filled([n, m], dtype) if flipped[0] else filled([n, m], dtype).T
            return partial(torch.mv, matrix, filled(matrix.shape[1:], dtype))
        k = sizes["k"]
        if call.kind == "gemm_compute":
            weight = filled([m, k], dtype)
            packed = library_operator("mkl_pack_matrix")(weight, n)
            return partial(
                library_operator("mkl_linear"), filled([n, k], dtype), packed, weight, None, n
            )
        left, right = _matrix([n, k], dtype, flipped[1]), _matrix([k, m], dtype, flipped[0])
        return partial(torch.mm, left, right, out=filled([n, m], dtype))

    yield prepare


def _matrix(shape: list[int], dtype: torch.dtype, transposed: bool) -> Tensor:
    *batch, rows, columns = shape
    return filled([*batch, columns, rows], dtype).mT if transposed else filled(shape, dtype)


RECIPES: dict[tuple[str, str], Callable[[LibraryCall], Attempts]] = {
    ("onednn", "convolution"): convolution,
    ("onednn", "deconvolution"): convolution,
    ("onednn", "reorder"): reorder,
    ("onednn", "inner_product"): _inner_product,
    ("onednn", "matmul"): _matmul,
    ("onednn", "eltwise"): _eltwise,
    ("onednn", "softmax"): _softmax,
    ("onednn", "prelu"): _prelu,
    ("onednn", "pooling"): _pooling,
    ("onednn", "batch_normalization"): _batch_normalization,
    ("onednn", "binary"): partial(_pairwise, torch.mul),
    ("onednn", "sum"): partial(_pairwise, torch.add),
    ("onednn", "rnn"): _rnn,
    **{("mkl", kind): _blas for kind in ("gemm", "gemm_compute", "gemv", "dot")},
}
