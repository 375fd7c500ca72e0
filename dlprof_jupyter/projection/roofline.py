"""What limits an operator: arithmetic, memory traffic, or the cost of a call."""

import math
from typing import NamedTuple

import numpy as np
from msgspec import Struct


class Level(Struct, frozen=True):
    name: str
    bytes: int | None
    bytes_per_second: float
    """NaN for memory, if too little was free to measure beyond the caches."""


class Floor(NamedTuple):
    ms: float
    bound: str
    """compute, memory or overhead."""


class Ceilings(Struct, frozen=True):
    """Measured on this machine, with this many threads."""

    threads: int
    flops_per_second: dict[str, float]
    levels: tuple[Level, ...]
    bandwidth_curve: tuple[tuple[int, float], ...]
    """Bytes a second, by the size of the working set."""
    call_ms: float
    """What the smallest operator takes."""

    def peak(self, dtype: str | None) -> float:
        # Signed, unsigned and quantised bytes are multiplied by the same instructions.
        name = "int8" if dtype and dtype.endswith("int8") else dtype
        return self.flops_per_second.get(name or "", self.flops_per_second["float32"])

    def bandwidth(self, working_set: float) -> float:
        sizes, rates = zip(*self.bandwidth_curve, strict=True)
        slowness = np.interp(math.log(max(working_set, 1)), np.log(sizes), 1 / np.array(rates))
        return float(1 / slowness)

    def level_of(self, working_set: float) -> str:
        return next(one.name for one in self.levels if not one.bytes or working_set <= one.bytes)

    def floor(self, flops: float, bytes: float, dtype: str | None) -> Floor:
        """The least time for one call. Unknown FLOPs count as none."""
        return max(
            Floor(self.call_ms, "overhead"),
            Floor(1e3 * bytes / self.bandwidth(bytes), "memory"),
            Floor(0 if math.isnan(flops) else 1e3 * flops / self.peak(dtype), "compute"),
        )
