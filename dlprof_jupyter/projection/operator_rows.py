"""Chooses the operators of a profile to replay, and sets each against its measured time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec
import torch

from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.projection.links import ForwardCall, link
from dlprof_jupyter.projection.replay.calls import Call, Refusal, Replay
from dlprof_jupyter.projection.replay.recorded import RecordedSite, call_at, is_composite, site_tree
from dlprof_jupyter.projection.replay.replayer import OUT_OF_TIME, Replayer
from dlprof_jupyter.projection.replay.stopwatch import outputs_of, time_call

# A composite operator picks its kernels by state that is not recorded, such as autocast or
# whether gradients are needed. So its kernels are replayed, unless its own time matters.
_OWN_SHARE = 0.02
_POINTWISE_TOO = """binary_cross_entropy_with_logits dropout hardswish hardtanh relu6 rsub silu gelu
    leaky_relu elu mish hardsigmoid softplus masked_fill where to"""


@dataclass
class Unit:
    """A site replayed with all that is inside it, or else only its own time, kept as measured."""

    site: RecordedSite
    call: Call | None
    replay: Replay | None
    reason: str | None = None

    @property
    def measured_ms(self) -> float:
        return float(self.site.row.total_ms if self.replay else self.site.row.self_ms)


class RecordedOperators:
    def __init__(self, profile: ProfileData) -> None:
        self._profile = profile
        self._sites = site_tree(profile.call_sites)
        self._calls: dict[tuple[Any, ...], Call | Refusal] = {}
        calls = profile.primitives
        self._onednn = set(zip(calls["op"], calls["op_shapes"], strict=True))

    def replayed(self, replayer: Replayer, threads: int) -> list[Unit]:
        """What torch refuses as a whole is tried again as the operators inside it."""
        units = []
        waiting = [site for site in self._sites.values() if site.parent is None]
        while waiting:
            chosen: list[tuple[RecordedSite, Call]] = []
            for site, call in self._outermost(waiting):
                if isinstance(call, Call):
                    chosen.append((site, call))
                else:
                    units.append(Unit(site, None, None, call.reason))
            weights: dict[Call, float] = {}
            for site, call in chosen:
                weights[call] = weights.get(call, 0) + site.row.total_ms
            longest_first = sorted(weights, key=weights.__getitem__, reverse=True)
            results = replayer.measure(time_call, longest_first, threads, "Replaying")
            waiting = []
            for site, call in chosen:
                if isinstance(result := results[call], Replay):
                    units.append(Unit(site, call, result))
                elif result is OUT_OF_TIME or "needs" in result.reason[:9]:
                    units += [Unit(one, None, None, result.reason) for one in site.walk()]
                else:
                    units.append(Unit(site, None, None, result.reason))
                    waiting += site.children
        return units

    def forward_graph(self, replayer: Replayer) -> list[ForwardCall]:
        flow: list[Any] = list(self._profile.dataflow.itertuples())
        sites = [self._sites.get(use.site) for use in flow]
        calls = [self._call(site) if site else None for site in sites]
        usable = (call for call in calls if isinstance(call, Call))
        shapes = replayer.measure(outputs_of, usable, 1, "Linking operators")

        def uses(piece: Iterable[Any]) -> Iterator[tuple[ForwardCall, list[Any], list[int]]]:
            for use, site, call in piece:
                if site is None or not site.row.calls:
                    continue
                outputs = shapes[call] if isinstance(call, Call) else None
                if isinstance(call, Call) and isinstance(outputs, list):
                    node = ForwardCall(call, outputs, bool(outputs) and _is_elementwise(call), site)
                else:
                    node = ForwardCall(_inputs_only(site), [], False, site, is_opaque=True)
                yield node, msgspec.json.decode(use.inputs), msgspec.json.decode(use.inner)

        try:
            pieces = groupby(zip(flow, sites, calls, strict=True), lambda one: one[0].piece)
            return [node for _, piece in pieces for node in link(uses(piece))]
        except (msgspec.MsgspecError, TypeError):
            return []

    def _outermost(self, roots: list[RecordedSite]) -> Iterator[tuple[RecordedSite, Any]]:
        waiting = list(roots)
        while waiting:
            site = waiting.pop()
            if site.is_operator and site.row.calls > 0:
                call = self._call(site)
                if isinstance(call, Call) and _is_wrapper(site, call):
                    call = Refusal("time between the operators inside it")
                yield site, call
                if isinstance(call, Call):
                    continue
            waiting += site.children

    def _call(self, site: RecordedSite) -> Call | Refusal:
        row = site.row
        # Lists, sparse tensors and indices are completed from the operators inside.
        inside = tuple(child.row.shapes for child in site.children)
        key = (row.name, row.shapes, row.strides, row.dtypes, row.arguments, inside)
        if key not in self._calls:
            was_logged = self._profile.stats.onednn_ms is not None
            self._calls[key] = call_at(site, key[:2] in self._onednn if was_logged else None)
        return self._calls[key]


def row_of(unit: Unit, replay_ms: float | None) -> dict[str, Any]:
    """`replay_ms` is one call's time on the threads that were asked for."""
    row, replay = unit.site.row, unit.replay
    inside = list(unit.site.walk()) if replay else [unit.site]
    flops = [site.row.flops for site in inside if not math.isnan(site.row.flops)]
    moved = row.bytes
    if unit.call and replay:
        moved = row.calls * unit.call.traffic(replay.outputs).total
    return {
        "name": row.name,
        "shapes": row.shapes,
        "phase": row.phase,
        "dtype": unit.site.tensor_dtype(),
        "calls": row.calls,
        "measured_ms": unit.measured_ms,
        "projected_ms": unit.measured_ms if replay_ms is None else row.calls * replay_ms,
        "gain_ms": unit.measured_ms - row.calls * replay.best_ms if replay else 0.0,
        "covered_ms": unit.measured_ms if replay and replay_ms is not None else 0.0,
        "flops": sum(flops) if flops else math.nan,
        "bytes": moved,
        "note": unit.reason,
    }


def _is_wrapper(site: RecordedSite, call: Call) -> bool:
    if not site.children or not is_composite(call.name, call.overload):
        return False
    # Under autocast, an operator casts its inputs and then calls itself.
    if any(child.row.name == site.row.name for child in site.children):
        return True
    return bool(site.row.self_ms < _OWN_SHARE * site.row.total_ms)


def _is_elementwise(call: Call) -> bool:
    operator = getattr(getattr(torch.ops.aten, call.name), call.overload)
    is_listed = call.name.removesuffix("_") in _POINTWISE_TOO.split()
    return is_listed or torch.Tag.pointwise in operator.tags


def _inputs_only(site: RecordedSite) -> Call:
    """An operator that cannot be made again still counts as a reader of its inputs."""
    return Call(site.row.name, "", site.tensor_arguments())
