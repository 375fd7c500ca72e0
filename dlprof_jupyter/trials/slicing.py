"""Times one long step in each of two workers, which take turns many times a second.

A machine's speed drifts within seconds, so whole steps of that length do not compare well. In
slices, both meet the same drift. Waiting goes on while a process is stopped, so this suits only
steps that compute all the time.
"""

import ctypes
import signal
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlprof_jupyter.base.errors import WorkerLost
from dlprof_jupyter.trials.timing import move_to_first_core
from dlprof_jupyter.trials.worker import Worker

_SLICE_SECONDS, _SHORTEST_STEP_SECONDS, _BUSY_SHARE = 0.025, 0.15, 0.9
_PR_SET_PDEATHSIG = 1

Side = tuple[Worker, Callable[[], object]]
"""A worker, and a step that can be sent to it."""
OwnClock = Callable[[Sequence[float]], NDArray[np.float64]]
"""Turns monotonic times into the seconds for which a side had run by then."""


def suits_slices(step_seconds: float, computing_share: float) -> bool:
    is_long = step_seconds >= _SHORTEST_STEP_SECONDS
    return sys.platform == "linux" and is_long and computing_share >= _BUSY_SHARE


class SlicedPair:
    """Each call gives the milliseconds of one step on each side."""

    def __init__(self, first: Side, second: Side, timeout: float) -> None:
        self._sides = [(worker, partial(_stamped, step)) for worker, step in (first, second)]
        self._timeout, self._latest = timeout, (1.0, 1.0)

    def __call__(self) -> tuple[float, float]:
        # In proportion to the latest times, so that both steps end together.
        slices = [2 * _SLICE_SECONDS * ms / sum(self._latest) for ms in self._latest]
        stamps, clocks = in_slices(self._sides, slices, self._timeout)
        first, second = (np.diff(own(ends))[0] for own, ends in zip(clocks, stamps, strict=True))
        self._latest = (1e3 * float(first), 1e3 * float(second))
        return self._latest


def in_slices(
    sides: Sequence[Side], slices: Sequence[float], timeout: float
) -> tuple[list[Any], list[OwnClock]]:
    """Runs two functions in turns of these seconds, and gives their results and their clocks."""
    turns: tuple[list[tuple[float, float]], ...] = ([], [])
    workers, started = [worker for worker, _ in sides], time.monotonic()
    try:
        for worker, function in sides:
            worker.call(_end_with_the_caller, timeout=timeout)
            worker.signal(signal.SIGSTOP)
            worker.start(function)
        running = [0, 1]
        while running:
            for side in list(running):
                if _take_turn(workers[side], slices[side], turns[side]):
                    running.remove(side)
            if time.monotonic() - started > timeout:
                raise WorkerLost(f"A step did not end within {timeout:.0f} s.")
    except BaseException:
        for worker in workers:
            worker.close()
        raise
    try:
        first = workers[0].result()
    finally:
        # Left unread, its answer would be taken for that of the next call.
        second = workers[1].result()
    return [first, second], [partial(_own_seconds, one) for one in turns]


def _take_turn(worker: Worker, seconds: float, turns: list[tuple[float, float]]) -> bool:
    resumed = time.monotonic()
    worker.signal(signal.SIGCONT)
    is_done = worker.has_answered(seconds)
    if not is_done:
        worker.signal(signal.SIGSTOP)
    turns.append((resumed, time.monotonic()))
    return is_done


def _own_seconds(turns: Sequence[tuple[float, float]], times: Sequence[float]) -> Any:
    edges = np.ravel(turns)
    is_turn = np.arange(len(edges) - 1) % 2 == 0
    return np.interp(times, edges, np.cumsum([0, *(np.diff(edges) * is_turn)]))


def _stamped(step: Callable[[], Any]) -> tuple[float, float]:
    """Linux has one monotonic clock for all processes."""
    move_to_first_core()
    started = time.monotonic()
    step()
    return started, time.monotonic()


def _end_with_the_caller() -> None:
    """A stopped process would not notice that its caller has been killed."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
