"""The time of a collective against its message size: latency, a transition, then bandwidth."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import nan
from statistics import median

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator
from scipy.optimize import isotonic_regression

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.simulation.tasks import ALL_REDUCE, SPARSE_ALL_REDUCE

_TOLERANCE = 0.05
# Above this size a message's time says nothing about latency.
_SMALL_BYTES = 1 << 16


@dataclass(frozen=True)
class Curve:
    """Flat up to the first knot and straight after the last, so continuous; and never falling."""

    sizes: tuple[float, ...]
    times: tuple[float, ...]
    latency_ms: float
    bytes_per_ms: float

    def ms(self, size: float) -> float:
        if size <= self.sizes[0]:
            return self.times[0]
        if size >= self.sizes[-1]:
            return self.times[-1] + (size - self.sizes[-1]) / self.bytes_per_ms
        transition = PchipInterpolator(np.log(self.sizes), np.log(self.times))
        return float(np.exp(transition(np.log(size))))


def fit_curve(samples: Iterable[tuple[float, float]]) -> Curve:
    """From (bytes, ms) pairs, both positive."""
    by_size = defaultdict(list)
    for size, ms in samples:
        by_size[size].append(ms)
    sizes = np.array(sorted(by_size), float)
    times = np.exp(isotonic_regression(np.log([median(by_size[size]) for size in sizes])).x)
    first = int(np.flatnonzero(times <= times[0] * (1 + _TOLERANCE))[-1])
    times[: first + 1] = np.median(times[: first + 1])
    latency = times[0] if sizes[0] <= _SMALL_BYTES and times[-1] > 2 * times[0] else 0.0
    rate = sizes[-1] / (times[-1] - latency)
    line = latency + sizes / rate
    last = len(sizes) - 1
    while last - 1 > first and abs(line[last - 1] / times[last - 1] - 1) < _TOLERANCE:
        last -= 1
    if last > first:
        times[last] = max(line[last], times[last - 1])
    knots = slice(first, last + 1)
    return Curve(
        tuple(sizes[knots].tolist()), tuple(times[knots].tolist()), float(latency), float(rate)
    )


def traffic(kind: str, ranks: int) -> float:
    """The bytes that each rank sends for each byte of its own input."""
    if kind in ("all_gather", SPARSE_ALL_REDUCE):
        return ranks - 1
    if kind == "broadcast":
        return min(1, ranks - 1)
    return (2 if kind == ALL_REDUCE else 1) * (ranks - 1) / ranks


@dataclass(frozen=True, repr=False)
class Network:
    """Collectives among `ranks` ranks. A message's size is that of one rank's input."""

    ranks: int
    _curves: dict[str, Curve]
    _basis: str = "measured"
    _host_share: float = 0.0
    """The processor time that a collective takes from computing, over its own time."""
    _copy_bytes_per_ms: float = nan
    _compute_slowdown: float = 1.0
    _memory_slowdown: float = 1.0
    """How much longer products, and passes over memory, take while the other ranks run too."""
    _samples: list[tuple[str, float, float]] = field(default_factory=list)

    def ms(self, kind: str, size: float, ranks: int | None = None) -> float:
        """The time of one collective. Other rank counts and kinds are projected as a ring."""
        ranks = ranks or self.ranks
        if ranks == 1:
            return 0.0
        if not self._curves:
            raise ArgumentError("No collective with a known size was seen, so none can be timed.")
        known = kind if kind in self._curves else next(iter(self._curves))
        curve = self._curves[known]
        transfer = (curve.ms(size) - curve.latency_ms) * traffic(kind, ranks)
        hops = (ranks - 1) / (self.ranks - 1)
        return curve.latency_ms * hops + transfer / traffic(known, self.ranks)

    @property
    def table(self) -> pd.DataFrame:
        rows = [
            (
                kind,
                curve.latency_ms or nan,
                curve.sizes[0],
                curve.sizes[-1],
                curve.bytes_per_ms * traffic(kind, self.ranks) / 1e6,
            )
            for kind, curve in self._curves.items()
        ]
        columns = ["kind", "latency_ms", "flat_to_bytes", "straight_from_bytes", "bus_gb_per_s"]
        return pd.DataFrame(rows, columns=columns)

    def __repr__(self) -> str:
        return f"Collectives on {self.ranks} ranks ({self._basis})\n{self.table.to_string()}"


def fit_curves(samples: Iterable[tuple[str, float, float]]) -> dict[str, Curve]:
    """From (kind, bytes, ms). All-reduce comes first, to stand in for kinds that were not seen."""
    by_kind = defaultdict(list)
    for kind, size, ms in samples:
        if size > 0 and ms > 0:
            by_kind[kind].append((size, ms))
    kinds = sorted(by_kind, key=lambda kind: (kind != ALL_REDUCE, kind))
    return {kind: fit_curve(by_kind[kind]) for kind in kinds}


def network_of(gb_per_s: float) -> Network:
    """A link known only by its bandwidth."""
    rate = gb_per_s * 1e6
    return Network(2, {ALL_REDUCE: Curve((1.0,), (1 / rate,), 0.0, rate)}, "bandwidth only")
