"""Tells when the machine itself is slow, as when a neighbour shares the physical cores.

Such spells last seconds and can double a time, and the system does not count them as waiting.
"""

from collections.abc import Callable, Iterable
from functools import cache

import msgspec
import numpy as np
import torch

from dlprof_jupyter.machine import store
from dlprof_jupyter.trials.timing import sample

Pace = tuple[float, float]
"""Seconds for a fixed run of tiny calls, and for a fixed product on all threads."""

_REMEMBERED, _REMEMBERED_SECONDS = 300, 86400
_QUIET_PERCENTILE = 15


def pace_now() -> Pace:
    tiny, square, result = _operands()

    def calls() -> None:
        for _ in range(30):
            tiny.neg()

    return _least_seconds(calls), _least_seconds(lambda: torch.mm(square, square, out=result))


def slower_of(first: Pace, second: Pace) -> Pace:
    return max(first[0], second[0]), max(first[1], second[1])


class PaceHistory:
    """What the pace has lately been on this machine, with this many threads."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        try:
            self._paces = msgspec.json.decode(store.recall(scope)[b""], type=list[Pace])
        except (KeyError, msgspec.MsgspecError):
            self._paces = []

    def add(self, paces: Iterable[Pace]) -> None:
        self._paces += paces
        # Thinned out rather than cut, so that one long spell cannot fill it.
        while len(self._paces) > _REMEMBERED:
            self._paces = self._paces[::2]
        store.remember(self._scope, {b"": msgspec.json.encode(self._paces)}, _REMEMBERED_SECONDS)

    def slowness(self, pace: Pace) -> float:
        """1 when the machine is quiet."""
        return float(max(np.array(pace) / np.percentile(self._paces, _QUIET_PERCENTILE, axis=0)))


@cache
def _operands() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return torch.ones(4), torch.ones(160, 160), torch.ones(160, 160)


def _least_seconds(run: Callable[[], object]) -> float:
    return min(sample(run, fewest=6)) / 1e3
