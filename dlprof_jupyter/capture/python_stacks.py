"""What a recording learns from looking at the stack: its lines, and the split of its fetches."""

import sys
import threading
from contextlib import suppress
from time import perf_counter_ns
from types import FrameType
from typing import Any

from dlprof_jupyter.analysis.lines import COMPILING
from dlprof_jupyter.capture.clock import Clock
from dlprof_jupyter.capture.data_stacks import DataStacks, inside_fetch
from dlprof_jupyter.capture.ledger import Ledger
from dlprof_jupyter.capture.line_times import LineTimes
from dlprof_jupyter.capture.stack_sampler import StackSampler
from dlprof_jupyter.capture.stacks import Stack, StackReader
from dlprof_jupyter.capture.tracker import Tracker
from dlprof_jupyter.capture.worker_stacks import WorkerStacks

_SKEWED_SHARE = 0.25


class PythonStacks:
    """Follows the thread that phases follow, on the run's clock with compiling added."""

    def __init__(self, clock: Clock, ledger: Ledger, tracker: Tracker) -> None:
        self.lines, self.workers = LineTimes(), WorkerStacks()
        self._data = DataStacks()
        self._clock, self._ledger, self._tracker = clock, ledger, tracker
        self._owner, self._phase = threading.get_ident(), "other"
        self._origin = perf_counter_ns() - clock.paused_ns
        self._span_began = 0
        self._outer = set(_callers(sys._getframe()))
        self.sampler = StackSampler(self, StackReader(self._outer), self._add)

    def threads(self) -> tuple[int, ...]:
        return self._tracker.driver_id or self._owner, self._owner

    def now(self) -> int | None:
        clock = self._clock
        return None if clock.is_paused else perf_counter_ns() - self._origin - clock.paused_ns

    def phase(self) -> str:
        # Between two spans there is none for an instant.
        self._phase = self._ledger.phase or self._phase
        return COMPILING if self._tracker.is_compiling else self._phase

    def has_moved_on(self) -> bool:
        before, self._span_began = self._span_began, self._ledger.since
        return before != self._span_began

    def stop(self) -> None:
        self.sampler.stop()
        self._outer.clear()

    def before_fork(self, frame: FrameType) -> None:
        starters = (one.f_code.co_qualname for one in _callers(frame))
        with suppress(OSError):
            self.workers.before_fork("_MultiProcessingDataLoaderIter.__init__" in starters)

    def after_fork_in_child(self) -> None:
        self.sampler.switching.restore()
        # A worker that may start no more threads must still do its work.
        with suppress(RuntimeError):
            self.workers.start_in_child()

    def is_skewed(self, wall_ns: int) -> bool:
        return self.sampler.switching.usual_ns > _SKEWED_SHARE * wall_ns

    def splits(self) -> dict[str, Any]:
        """For `Setup`."""
        return {
            f"{where}_{name}": value
            for where, split in (("data", self._data.split()), ("worker", self.workers.close()))
            for name, value in zip(("samples", "transforms", "hotspot"), split, strict=True)
        }

    def _add(self, stack: Stack, phase: str, ns: int) -> None:
        self.lines.add(stack, phase, ns)
        if phase == "data":
            self._data.add(inside_fetch(stack), ns)


def _callers(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames
