"""Calls that several threads made side by side take less wall time than their times add up to."""

from collections import defaultdict
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Key = TypeVar("Key")

# oneDNN's clock ticks in microseconds.
_ROUNDING_MS = 0.002


def wall_shares(start_ms: ArrayLike, ms: ArrayLike) -> NDArray[np.float64]:
    """The part of each call's time that counts. Calls that overlap share the time they span."""
    order = np.argsort(start_ms, kind="stable")
    shares = np.ones(len(order))
    if len(order) < 2:
        return shares
    starts, lengths = np.asarray(start_ms, float)[order], np.asarray(ms, float)[order]
    starts -= starts[0]
    busy_until = np.maximum.accumulate(starts + lengths)
    opens = np.r_[True, starts[1:] > busy_until[:-1] - _ROUNDING_MS]
    first = np.flatnonzero(opens)
    last = np.r_[first[1:], len(order)] - 1
    spanned, added = busy_until[last] - starts[first], np.add.reduceat(lengths, first)
    overlapping = (last > first) & (added > spanned)
    share = np.divide(spanned, added, out=np.ones(len(first)), where=overlapping)
    shares[order] = share[np.cumsum(opens) - 1]
    return shares


class Overlaps(Generic[Key]):
    """Gathers calls of many kinds, to tell by how much each kind's added time is too long."""

    def __init__(self) -> None:
        self._keys: list[Key] = []
        self._starts: list[float] = []
        self._ms: list[float] = []

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: Key, start_ms: list[float], ms: list[float]) -> None:
        self._keys += [key] * len(ms)
        self._starts += start_ms
        self._ms += ms

    def take_excess(self) -> dict[Key, float]:
        """In milliseconds. The calls are then forgotten."""
        excess = (1 - wall_shares(self._starts, self._ms)) * self._ms
        totals: dict[Key, float] = defaultdict(float)
        for index in np.flatnonzero(excess).tolist():
            totals[self._keys[index]] += float(excess[index])
        self._keys, self._starts, self._ms = [], [], []
        return totals
