"""Looks out for a peak of memory that other threads make between the recording thread's blocks."""

import threading
import time
from collections.abc import Callable

from dlprof_jupyter.analysis.memory import Allocation

_INTERVAL_SECONDS = 0.001


class MemoryWatch:
    def __init__(self, read_total: Callable[[], int]) -> None:
        self._read_total = read_total
        self._highest = self._look()
        self._start: Allocation | None = self._highest
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="dlprof-memory", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def completed(self, allocations: list[Allocation]) -> list[Allocation]:
        """With the highest total since the last call, if none of them reached it."""
        now = self._look()
        highest, self._highest = max(self._highest, now, key=lambda one: one.total or 0), now
        reached = max((one.total or 0 for one in allocations), default=0)
        start, self._start = [self._start] if self._start else [], None
        return [*start, *allocations, *([highest] if (highest.total or 0) > reached else [])]

    def _look(self) -> Allocation:
        return Allocation(time.time_ns(), None, "cpu", 0, 0, self._read_total())

    def _watch(self) -> None:
        while not self._stopped.wait(_INTERVAL_SECONDS):
            if self._read_total() > (self._highest.total or 0):
                self._highest = self._look()
