"""Neighbouring operators that could run as one, and the most that this could gain."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import isqrt, prod
from typing import Any, NamedTuple

import pandas as pd

from dlprof_jupyter.analysis.traffic import TensorSpec
from dlprof_jupyter.projection.links import ForwardCall
from dlprof_jupyter.projection.results import table_of
from dlprof_jupyter.projection.roofline import Ceilings

DEPTHWISE_POINTWISE = "depthwise + pointwise"
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution", "_convolution")
_NORMS = ("batch_norm", "native_batch_norm")
_PADS = ("pad", "constant_pad_nd")
_WORTHWHILE = 1.1


class LayerCost(NamedTuple):
    flops: float
    bytes: float


class _Fusible(NamedTuple):
    kind: str
    members: Sequence[ForwardCall]
    between: Sequence[ForwardCall] = ()
    """What lies between two convolutions. It is taken as folded into the first."""


def fusion_times(
    layers: Sequence[LayerCost],
    saved_bytes: float,
    peak: float,
    bandwidth: float,
    repeats: float = 1,
) -> tuple[float, float]:
    """Roofline milliseconds apart and fused. Fused, the first layer is computed `repeats` times."""
    apart = sum(max(layer.flops / peak, layer.bytes / bandwidth) for layer in layers)
    flops = sum(layer.flops for layer in layers) + (repeats - 1) * layers[0].flops
    fused = max(flops / peak, (sum(layer.bytes for layer in layers) - saved_bytes) / bandwidth)
    return 1e3 * apart, 1e3 * fused


def recomputation(tile: int, size: int, stride: int) -> float:
    """How often neighbouring square tiles of a second convolution need the same input value."""
    return max(1.0, ((tile - 1) * stride + size) ** 2 / (tile * stride) ** 2)


def fusion_table(nodes: list[ForwardCall], ceilings: Ceilings) -> pd.DataFrame:
    """One row for each place in the model. Its figures are for all of its calls."""
    runs = Counter(node.site for node in nodes)
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    for candidate in (*_around_convolutions(nodes), *_elementwise_chains(nodes)):
        site = candidate.members[0].site
        calls = site.row.calls / runs[site]
        described, each = _assess(candidate, ceilings)
        place = (candidate.kind, *(node.site for node in candidate.members))
        row = rows.setdefault(place, {**described, "calls": 0, **dict.fromkeys(each, 0)})
        for column, amount in {"calls": 1, **each}.items():
            row[column] += amount * calls
    ranked = sorted(rows.values(), key=lambda row: (not row["worthwhile"], -row["saving_ms"]))
    return table_of("fusions", ranked)


def _around_convolutions(nodes: list[ForwardCall]) -> Iterator[_Fusible]:
    for node in nodes:
        if node.call.name not in _CONVOLUTIONS:
            continue
        tail = [node]
        while (reader := _only_reader(tail[-1])) and _is_epilogue(reader, tail[-1]):
            tail.append(reader)
        if len(tail) > 1:
            has_norm = any(one.call.name in _NORMS or len(_tensors(one)) > 1 for one in tail[1:])
            start = "convolution + norm" if has_norm else "convolution"
            yield _Fusible(start + _activation(tail[-1]), tail)
        while (reader := _only_reader(tail[-1])) and reader.call.name in _PADS:
            tail.append(reader)
        for second in tail[-1].readers:
            if second.call.name in _CONVOLUTIONS and second.sources.get(0) is tail[-1]:
                first_weight, second_weight = _tensors(node)[1].shape, _tensors(second)[1].shape
                is_pair = first_weight[1] == 1 < first_weight[0] and prod(second_weight[2:]) == 1
                kind = DEPTHWISE_POINTWISE if is_pair else "convolution pair"
                yield _Fusible(kind, [node, second], tail[1:])


def _activation(last: ForwardCall) -> str:
    return " + activation" if last.is_elementwise and len(_tensors(last)) == 1 else ""


def _is_epilogue(node: ForwardCall, source: ForwardCall) -> bool:
    """A norm, an activation, or arithmetic with one value for each channel."""
    shape = source.outputs[0].spec.shape
    whole = [spec for spec in _tensors(node) if prod(spec.shape) > max(shape[:2])]
    return node.call.name in _NORMS or (node.is_elementwise and [s.shape for s in whole] == [shape])


def _elementwise_chains(nodes: list[ForwardCall]) -> Iterator[_Fusible]:
    in_epilogues = {
        node
        for candidate in _around_convolutions(nodes)
        if candidate.kind.startswith("convolution +")
        for node in candidate.members
    }
    chains: list[list[ForwardCall]] = []
    # Only those since the last other operator: a fused kernel runs at one moment.
    open_chains: list[list[ForwardCall]] = []
    for node in nodes:
        if not node.is_elementwise or node in in_epilogues:
            open_chains = []
            continue
        shape = node.outputs[0].spec.shape
        sources = {one for one in node.sources.values() if one.outputs[0].spec.shape == shape}
        joined = [chain for chain in open_chains if sources.intersection(chain)]
        chain = [*(member for one in joined for member in one), node]
        open_chains = [one for one in open_chains if not any(one is old for old in joined)]
        open_chains.append(chain)
        for old in joined:
            old.clear()
        chains.append(chain)
    return (_Fusible("element-wise chain", chain) for chain in chains if len(chain) > 1)


def _assess(candidate: _Fusible, ceilings: Ceilings) -> tuple[dict[str, Any], dict[str, float]]:
    members, first = candidate.members, candidate.members[0]
    layers = [_work(node) for node in members]
    reread, unwritten = _bytes_saved(candidate)
    footprint = max(layer.bytes for layer in layers)
    repeats, obstacle = _tiling(candidate, ceilings)
    roofs = (ceilings.peak(first.outputs[0].spec.dtype), ceilings.bandwidth(footprint))
    apart, fused = fusion_times(layers, reread + unwritten, *roofs, repeats)
    # The backward pass needs the values in between, so training still writes them.
    in_training = fusion_times(layers, reread, *roofs, repeats)[1]
    ceiling = apart / fused if fused else 1.0
    if obstacle is None and ceiling < _WORTHWHILE:
        obstacle = "Arithmetic limits it, and fusing saves only memory traffic."
        if repeats > 1:
            obstacle += f" Tiles overlap, which adds {repeats - 1:.0%} to the first layer."
    elif obstacle is None and apart < 2 * len(members) * ceilings.call_ms:
        obstacle = "Its tensors are tiny: the calls cost more than the memory traffic."
    needs_batch = any(_uses_batch_statistics(node) for node in (*members, *candidate.between))
    described = {
        "kind": candidate.kind,
        "operators": ", ".join(node.call.name for node in members),
        "module": first.site.row.module,
        "shape": str(list(first.outputs[0].spec.shape)),
        "ceiling": ceiling,
        "training_ceiling": 1.0 if needs_batch else apart / in_training if in_training else 1.0,
        "worthwhile": obstacle is None,
        "reason": obstacle
        or f"Limited by {ceilings.level_of(footprint)} bandwidth."
        + (" Batch statistics rule it out in training." if needs_batch else ""),
    }
    return described, {
        "measured_ms": sum(node.site.row.total_ms / node.site.row.calls for node in members),
        "saving_ms": max(0.0, apart - fused),
        "bytes_saved": reread + unwritten,
        "training_bytes_saved": 0 if needs_batch else reread,
    }


def _bytes_saved(candidate: _Fusible) -> tuple[float, float]:
    """Reads, and writes, that no longer happen."""
    inside = [*candidate.members, *candidate.between]
    reread = unwritten = 0
    for node in candidate.members[:-1]:
        # Across a pair, what is read is the end of the first convolution's tail.
        last = candidate.between[-1] if candidate.between else node
        readers = [reader for reader in last.readers if reader in inside]
        reread += len(readers) * node.outputs[0].spec.bytes
        if readers and readers == last.readers and not last.has_unknown_readers:
            unwritten += node.outputs[0].spec.bytes
    return reread, unwritten


def _tiling(candidate: _Fusible, ceilings: Ceilings) -> tuple[float, str | None]:
    """How often a pair computes its first layer, and what stands in its way."""
    first, second = candidate.members[:2]
    if second.call.name not in _CONVOLUTIONS:
        return 1, None
    if _only_reader((first, *candidate.between)[-1]) is None:
        return 1, "Other operators read the first result too, so it must still be written."
    level = next((one for one in ceilings.levels if one.name == "L2"), ceilings.levels[0])
    room = (level.bytes or 0) // ceilings.threads - sum(
        _tensors(n)[1].bytes for n in (first, second)
    )
    between, kernel = first.outputs[0].spec, _tensors(second)[1].shape[-1]
    stride = max(1, round(between.shape[-1] / second.outputs[0].spec.shape[-1]))
    width = isqrt(int(max(0, room) / (between.shape[1] * between.item_bytes)))
    if width < kernel:
        return 1, f"The two sets of weights and one tile do not fit in {level.name}."
    if width >= max(between.shape[2:]):
        return 1, None
    return recomputation((width - kernel) // stride + 1, kernel, stride), None


def _work(node: ForwardCall) -> LayerCost:
    costs = [site.row.flops for site in node.site.walk() if site.row.flops > 0]
    moved = sum(spec.bytes for spec in (*_tensors(node), *(one.spec for one in node.outputs)))
    return LayerCost(sum(costs) / node.site.row.calls, moved)


def _uses_batch_statistics(node: ForwardCall) -> bool:
    return node.call.name in _NORMS and node.call.arguments[5] is True


def _only_reader(node: ForwardCall) -> ForwardCall | None:
    return node.readers[0] if len(node.readers) == 1 and not node.has_unknown_readers else None


def _tensors(node: ForwardCall) -> list[TensorSpec]:
    return [spec for spec in node.call.tensors() if spec.shape]
