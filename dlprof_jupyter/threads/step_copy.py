"""In a worker: a copy of the user's step under one candidate, and the timing of it."""

import os
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import psutil
import torch

from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.threads import openmp
from dlprof_jupyter.threads.graph_width import width_of
from dlprof_jupyter.threads.settings import apply_threads, requested, scheduler_activity
from dlprof_jupyter.torch_compat.compiling import allow_many_recompiles
from dlprof_jupyter.trials.candidate import Candidate, Threads
from dlprof_jupyter.trials.copying import Snapshot
from dlprof_jupyter.trials.pool import Hosted, Pool
from dlprof_jupyter.trials.timing import block_ms, sample

_WARM_UP_SECONDS, _WARM_UP_STEPS = 0.2, 2
_MOST_LEARNING_STEPS = 1000
_LONG_STEP_MS = 1000


class StepFacts(NamedTuple):
    width: float
    scheduled: bool
    forks: bool
    """Whether it may use torch's inter-op pool."""


def host_copy(
    pool: Pool, snapshot: Snapshot, candidate: Candidate, marks: Collection[str] = ()
) -> "Hosted[StepCopy]":
    if candidate.torch_inter:
        marks = [*marks, f"an inter-op pool of {candidate.torch_inter}"]
    return pool.host(partial(StepCopy, snapshot, candidate), candidate.environment, marks)


class StepCopy(ExitStack):
    """Closing it undoes its remedies, which may have reached into an imported module."""

    def __init__(self, snapshot: Snapshot, candidate: Candidate) -> None:
        super().__init__()
        if candidate.torch_inter not in (None, torch.get_num_interop_threads()):
            torch.set_num_interop_threads(candidate.torch_inter or 1)
        self.objects = snapshot.restore()
        self._steps_run, self._step_ms = 0, 0.0
        self._threads: Threads | None = None
        self._warmed: set[Threads | None] = set()
        if candidate.threads:
            self._set(candidate.threads)
        with ExitStack() as changes:
            for remedy in candidate.remedies:
                changes.enter_context(remedy.apply_to(self.objects))
            self.push(changes.pop_all())

    def step(self) -> object:
        self._steps_run += 1
        return self.objects[0]()

    def warm_up(
        self, threads: Threads | None = None, cpus: list[int] | None = None, seconds: float = 1e9
    ) -> bool:
        """Moves to these threads and cores. False if the scheduler is still learning by then."""
        deadline = Deadline(seconds)
        for thread in psutil.Process().threads() if cpus else ():
            with suppress(OSError, AttributeError):
                os.sched_setaffinity(thread.id, cpus or ())
        if not self._warmed:
            # The first steps create primitives and optimizer state, and grow the heap.
            fewest = max(0, _WARM_UP_STEPS - self._steps_run)
            if fewest or self._step_ms < 1e3 * _WARM_UP_SECONDS:
                self._step_ms = min(sample(self.step, _WARM_UP_SECONDS, fewest=max(1, fewest)))
            self._warmed.add(self._threads)
        if threads and threads != self._threads:
            self._set(threads)
            # A change of count empties oneDNN's caches, which only a long step does not notice.
            if threads not in self._warmed or self._step_ms < _LONG_STEP_MS:
                self.step()
            self._warmed.add(threads)
        for _ in range(_MOST_LEARNING_STEPS):
            if not scheduler_activity.is_learning():
                break
            self.step()
            if not deadline.left:
                return False
        return True

    def note_step_ms(self, ms: float) -> None:
        self._step_ms = ms

    def step_ms(self) -> float:
        return self._step_ms

    def mean_ms(self) -> float:
        """Of one block of steps."""
        return block_ms(self.objects[0])

    def step_times(self, seconds: float) -> list[float]:
        times = sample(self.objects[0], seconds)
        self._step_ms = min(times)
        return times[len(times) // 5 :]

    def pace(self) -> tuple[float, float]:
        """The seconds of a step, and the share of them in which its thread computes."""
        wall, computing = time.perf_counter(), time.thread_time()
        ms = self.mean_ms()
        return ms / 1e3, (time.thread_time() - computing) / (time.perf_counter() - wall)

    def rest(self) -> None:
        """Idle OpenMP threads would spin on the cores that another process is timed on next."""
        if runtime := openmp.runtime():
            runtime.rest()

    def facts(self) -> StepFacts:
        try:
            # Refused once the pool has started, or has been sized.
            torch.set_num_interop_threads(torch.get_num_interop_threads())
            forks = False
        except RuntimeError:
            forks = True
        return StepFacts(width_of(self.step), scheduler_activity.has_run, forks)

    def has_loaded(self, libraries: list[str]) -> bool:
        """The loader ignores a preload that it cannot use."""
        mapped = {os.path.realpath(one.path) for one in psutil.Process().memory_maps()}
        return all(os.path.realpath(library) in mapped for library in libraries)

    def _set(self, threads: Threads) -> None:
        apply_threads(threads.intra)
        requested.pools, self._threads = threads.inter, threads
        allow_many_recompiles()
