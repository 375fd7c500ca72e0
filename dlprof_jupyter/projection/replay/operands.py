"""Real arguments for a call: harmless numbers, and indices that are valid and realistic."""

from collections.abc import Callable
from itertools import cycle
from math import prod
from typing import Any

import torch

from dlprof_jupyter.analysis.lookups import indices_like
from dlprof_jupyter.analysis.traffic import TensorSpec
from dlprof_jupyter.projection.replay.calls import Call, Named
from dlprof_jupyter.torch_compat.operators import schema_of, sparse_rows, written_names

_PATTERN = 1 << 16
# Fresh indices for each call, so that a large table is not read from the cache.
_INDEX_SETS = 6
_INDEX_NAMES = ("index", "indices", "target", "max_indices", "maximum_indices")


def operator_of(call: Call) -> Any:
    return getattr(getattr(torch.ops.aten, call.name), call.overload)


def named_arguments(call: Call, make: Callable[[TensorSpec], Any]) -> dict[str, Any]:
    def built(item: Any) -> Any:
        if isinstance(item, tuple):
            return [built(one) for one in item]
        if isinstance(item, Named):
            return getattr(torch, item.name)
        return make(item) if isinstance(item, TensorSpec) else item

    names = (argument.name for argument in schema_of(operator_of(call)).arguments)
    return dict(zip(names, map(built, call.arguments), strict=True))


def split(call: Call, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Positional and keyword arguments."""
    keywords = {one.name for one in schema_of(operator_of(call)).arguments if one.kwarg_only}
    positional = [value for name, value in named.items() if name not in keywords]
    return positional, {name: named[name] for name in keywords}


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_sparse:
        strides = (0,) * tensor.dim()
        return TensorSpec(tuple(tensor.shape), strides, dtype, sparse_rows=sparse_rows(tensor))
    return TensorSpec(tuple(tensor.shape), tuple(tensor.stride()), dtype)


class Operands:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._named = named = named_arguments(call, _tensor)
        specs = dict(zip(named, call.arguments, strict=True))
        self._sets: dict[str, Any] = {}
        for name in _INDEX_NAMES:
            spec = specs.get(name)
            if isinstance(spec, TensorSpec) and spec.dtype in ("int64", "int32"):
                bound = _bound(call.name, name, named)
                count = _INDEX_SETS if "embedding" in call.name else 1
                sets = [_indices(spec, bound, seed) for seed in range(count)]
                named[name], self._sets[name] = sets[0], cycle(sets)
        for word, prepare in _COUPLED.items():
            if word in call.name:
                prepare(call.name, named)
        # Repeated in place, some functions would run off to infinity or to subnormal numbers.
        self._overwritten = [
            named[name]
            for name in written_names(operator_of(call))
            if _is_small_and_real(named[name])
        ]

    def fresh(self) -> tuple[list[Any], dict[str, Any]]:
        for tensor in self._overwritten:
            tensor.fill_(1.0001)
        if "embedding" in self._call.name:
            self._named |= {name: next(sets) for name, sets in self._sets.items()}
        return split(self._call, self._named)


def _is_small_and_real(value: Any) -> bool:
    """Only small tensors are run often enough to drift."""
    is_dense = isinstance(value, torch.Tensor) and not value.is_sparse
    return is_dense and value.is_floating_point() and value.numel() < 1 << 18


def _tensor(spec: TensorSpec) -> torch.Tensor:
    dtype = getattr(torch, spec.dtype)
    if spec.sparse_rows is not None:
        rows = _indices(TensorSpec((1, spec.sparse_rows), (1, 1), "int64"), spec.shape[0], 0)
        values = torch.ones(spec.sparse_rows, *spec.shape[1:], dtype=dtype)
        return torch.sparse_coo_tensor(rows, values, spec.shape, check_invariants=False)
    if spec.below is not None:
        return _indices(spec, spec.below, 0)
    if dtype == torch.bool:
        flat = torch.rand(spec.span) < (0.5 if spec.share is None else spec.share)
    elif dtype.is_floating_point and spec.span:
        # Close to one, and unequal: comparisons are then as hard to predict as real ones.
        pattern = torch.empty(min(spec.span, _PATTERN)).uniform_(0.99, 1.01).to(dtype)
        flat = pattern.repeat(-(-spec.span // len(pattern)))
    else:
        flat = torch.ones(spec.span, dtype=dtype)
    return flat.as_strided(spec.shape, spec.strides)


def _indices(spec: TensorSpec, bound: int, seed: int) -> torch.Tensor:
    dtype, bound = getattr(torch, spec.dtype), max(1, bound)
    if spec.reuse and spec.span:
        factors = list(spec.reuse.factors)
        flat = torch.from_numpy(indices_like(factors, spec.reuse.distinct, spec.span, bound, seed))
    else:
        flat = torch.randint(bound, (spec.span,))
    return flat.to(dtype).as_strided(spec.shape, spec.strides)


def _bound(operator: str, argument: str, named: dict[str, Any]) -> int:
    source = named.get("self")
    if "embedding" in operator:
        if argument != "indices":
            return 1
        return int(named["num_weights"] if "num_weights" in named else len(named["weight"]))
    if source is None or not source.dim():
        return 1
    if argument == "target":
        return int(source.shape[min(1, source.dim() - 1)])
    return int(source.shape[named["dim"]]) if isinstance(named.get("dim"), int) else 1


def _even_bags(_: str, named: dict[str, Any]) -> None:
    lookups = named["indices"].numel()
    if named.get("offsets") is not None:
        bags = max(1, len(named["offsets"]) - bool(named.get("include_last_offset")))
        named["offsets"].copy_(torch.arange(len(named["offsets"])) * lookups // bags)
    if named.get("offset2bag") is not None and named["offset2bag"].numel():
        named["offset2bag"].copy_(torch.arange(lookups) * len(named["grad"]) // lookups)


def _true_maxima(operator: str, named: dict[str, Any]) -> None:
    forward = getattr(torch.ops.aten, operator.removesuffix("_backward"))
    if "adaptive" in operator:
        size = named["grad_output"].shape[-int(operator.removesuffix("d_backward")[-1]) :]
        named["indices"] = forward(named["self"], size)[1]
    else:
        settings = ("self", "kernel_size", "stride", "padding", "dilation", "ceil_mode")
        named["indices"] = forward(*(named[name] for name in settings))[1]


def _true_workspace(_: str, named: dict[str, Any]) -> None:
    settings = "reverse batch_sizes mode hidden_size num_layers has_biases bidirectional"
    inputs = [*list(named.values())[:7], *(named[name] for name in settings.split())]
    with torch.enable_grad():
        outputs = torch.ops.aten.mkldnn_rnn_layer(*inputs, named["batch_first"], named["train"])
    named["workspace"] = outputs[3]


def _small_weights(_: str, named: dict[str, Any]) -> None:
    """Weights of one would saturate the gates, and the gradients would be subnormal."""
    for name, value in named.items():
        if name.startswith("weight") and value is not None:
            value.uniform_(-1, 1).div_(prod(value.shape[1:]) ** 0.5 * 4)


def _probabilities(_: str, named: dict[str, Any]) -> None:
    for name in ("self", "target", "p"):
        if isinstance(named.get(name), torch.Tensor) and named[name].is_floating_point():
            named[name] = named[name] * 0.5


def _log_probabilities(_: str, named: dict[str, Any]) -> None:
    named["output"] = -named["output"]


# Arguments that must agree with one another, by part of the operator's name.
_COUPLED: dict[str, Callable[[str, dict[str, Any]], None]] = {
    "embedding_bag": _even_bags,
    "max_pool2d_with_indices_backward": _true_maxima,
    "max_pool3d_with_indices_backward": _true_maxima,
    "adaptive_max_pool2d_backward": _true_maxima,
    "adaptive_max_pool3d_backward": _true_maxima,
    "mkldnn_rnn_layer": _small_weights,
    "mkldnn_rnn_layer_backward": _true_workspace,
    "binary_cross_entropy": _probabilities,
    "bernoulli": _probabilities,
    "_log_softmax_backward_data": _log_probabilities,
}
