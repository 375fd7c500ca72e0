"""The time of a call that was never replayed, from replays of the same call at other sizes.

Calls that differ only by one factor in some of their sizes lie on a curve: over batch sizes a fixed
cost plus a cost for each sample, and over widths or resolutions a power of the factor.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import isclose, log
from typing import Any, NamedTuple

from dlprof_jupyter.analysis.traffic import TensorSpec
from dlprof_jupyter.projection.replay.calls import Call, Replay

_WIDEST_GAP, _FURTHEST_BEYOND = 4.0, 2.0
# Below this, a larger size may still leave a cache or bring in more threads.
_SETTLED_MS = 1.0


class Replayed(NamedTuple):
    call: Call
    replay: Replay

    @property
    def typical_ms(self) -> float:
        return self.replay.typical_ms


class Modelled(NamedTuple):
    typical_ms: float
    nearest: Replayed
    scale: float
    """The call's size over the nearest one's."""


class ReplayInterpolator:
    def __init__(self, replays: Mapping[Call, Any]) -> None:
        self._families: dict[str, list[tuple[list[int], Replayed]]] = defaultdict(list)
        for call, replay in replays.items():
            if isinstance(replay, Replay):
                family, sizes = _split(call)
                self._families[family].append((sizes, Replayed(call, replay)))

    def estimate(self, call: Call, at_any_distance: bool = False) -> Modelled | None:
        """None where replaying would be clearly better."""
        family, sizes = _split(call)
        lines: dict[tuple[int, ...], dict[float, Replayed]] = defaultdict(dict)
        for other, replay in self._families.get(family, ()):
            axes = tuple(
                n for n, pair in enumerate(zip(sizes, other, strict=True)) if _differ(pair)
            )
            ratios = [other[n] / sizes[n] for n in axes if sizes[n] > 0 < other[n]]
            if axes and len(ratios) == len(axes) and all(isclose(r, ratios[0]) for r in ratios):
                lines[axes][ratios[0]] = replay
        estimates = (_on_line(points, at_any_distance) for points in lines.values())
        return min(filter(None, estimates), key=lambda one: abs(one.scale - 1), default=None)


def _differ(pair: tuple[int, int]) -> bool:
    return pair[0] != pair[1]


def _on_line(points: dict[float, Replayed], at_any_distance: bool) -> Modelled | None:
    """The points are by their size relative to the wanted one."""
    smaller, larger = sorted(r for r in points if r < 1), sorted(r for r in points if r > 1)
    if smaller and larger and (at_any_distance or larger[0] / smaller[-1] <= _WIDEST_GAP):
        low, high = smaller[-1], larger[0]
        below, above = points[low].typical_ms, points[high].typical_ms
        on_line = below + (above - below) * (1 - low) / (high - low)
        as_power = below * (above / below) ** (log(1 / low) / log(high / low))
        nearest = low if low * high > 1 else high
        # Each is exact for its own kind of growth, and too high for the other's.
        return Modelled(min(on_line, as_power), points[nearest], 1 / nearest)
    if not smaller:
        return None
    top = points[smaller[-1]]
    in_proportion = Modelled(top.typical_ms / smaller[-1], top, 1 / smaller[-1])
    if at_any_distance:
        return in_proportion
    if len(smaller) < 2 or top.typical_ms < _SETTLED_MS or in_proportion.scale > _FURTHEST_BEYOND:
        return None
    # Only a kernel whose time already grows in proportion is trusted to go on so.
    before = points[smaller[-2]].typical_ms / smaller[-2]
    return in_proportion if isclose(before, in_proportion.typical_ms, rel_tol=0.1) else None


def _split(call: Call) -> tuple[str, list[int]]:
    """What must be equal within a family, and the sizes that may differ."""
    sizes: list[int] = []

    def parts(item: Any) -> Iterator[Any]:
        if isinstance(item, TensorSpec):
            sizes.extend((*item.shape, item.sparse_rows or 0))
            order = sorted(range(len(item.shape)), key=lambda axis: -item.strides[axis])
            expanded = [axis for axis, step in enumerate(item.strides) if not step]
            repeats = item.reuse and item.reuse.factors[0] < 0.5
            yield item.dtype, order, expanded, item.below, item.share, repeats
        elif isinstance(item, tuple):
            yield [part for one in item for part in parts(one)]
        elif type(item) is int and item > 1:
            sizes.append(item)
            yield int
        else:
            yield item

    return repr((call.name, call.overload, *parts(call.arguments))), sizes
