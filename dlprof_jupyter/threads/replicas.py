"""The cost of a thread setting, measured on as many copies of a step as the objective needs."""

import math
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.machine.memory import free_bytes
from dlprof_jupyter.machine.topology import Topology
from dlprof_jupyter.threads.step_copy import StepCopy, host_copy
from dlprof_jupyter.trials.candidate import Candidate, Threads
from dlprof_jupyter.trials.copying import Snapshot
from dlprof_jupyter.trials.pool import Hosted, Pool

_BLOCK_SECONDS = {"time": 0.1, "p50": 0.15, "p99": 0.4, "throughput": 0.15}
_MEMORY_SHARE = 0.6


class Replicas(ExitStack):
    """For serving objectives, as many as fill the cores; else one. They start warmed up."""

    def __init__(
        self,
        pool: Pool,
        snapshot: Snapshot,
        objective: str,
        topology: Topology,
        deadline: Deadline,
        on_block: Callable[[], object],
        candidate: Candidate,
    ) -> None:
        super().__init__()
        self._host = partial(host_copy, pool, snapshot, candidate)
        self._objective, self._topology = objective, topology
        self._deadline, self._on_block = deadline, on_block
        self._copies: list[Hosted[StepCopy]] = []
        self.most = 1
        self.takes_turns = objective != "time"
        """Whether other processes are timed in between."""
        self.fewest_steps = math.inf
        self.was_learning = False

    @property
    def first(self) -> Hosted[StepCopy]:
        if not self._copies:
            self.grow(1)
            if self._objective != "time":
                room = _MEMORY_SHARE * free_bytes()
                self.most += int(room / self._copies[0].worker.resident_bytes())
        return self._copies[0]

    def count_for(self, threads: Threads) -> int:
        return max(1, min(self._topology.usable // threads.cores, self.most))

    def grow(self, count: int) -> None:
        new = [self._host() for _ in range(count - len(self._copies))]
        for copy in new:
            self.callback(copy.release, reuse_worker=False)
        self._on_each(new, StepCopy.warm_up, None, None, self._deadline.left)
        self._on_each(new, StepCopy.rest)
        self._copies += new

    def measure(self, threads: Threads) -> float:
        assert self.first
        self.grow(count := self.count_for(threads))
        copies = self._copies[:count]
        for place, copy in enumerate(copies):
            cpus = self._cpus(place, count, threads.cores)
            copy.start(StepCopy.warm_up, threads, cpus, self._deadline.left)
        self.was_learning |= not all([copy.result() for copy in copies])  # noqa: C419
        seconds = _BLOCK_SECONDS[self._objective]
        times = self._on_each(copies, StepCopy.step_times, seconds)
        if self.takes_turns:
            self._on_each(copies, StepCopy.rest)
        self.fewest_steps = min(self.fewest_steps, sum(map(len, times)))
        return cost_of(times, self._objective)

    def _cpus(self, place: int, count: int, threads: int) -> list[int] | None:
        # Under a quota, the other cores belong to other people, who may be busy on any of them.
        if self._objective == "time" or self._topology.usable < len(self._topology.cores):
            return None
        cores = self._topology.in_order()
        mine = cores if count == 1 else cores[place * threads : (place + 1) * threads]
        return [cpu for core in mine for cpu in core.cpus]

    def _on_each(self, copies: list[Hosted[StepCopy]], method: Any, *arguments: Any) -> list[Any]:
        for copy in copies:
            copy.start(method, *arguments)
        results = [copy.result() for copy in copies]
        self._on_block()
        return results


def cost_of(times: list[list[float]], objective: str) -> float:
    """From each replica's step times. Always milliseconds, and lower is better."""
    if objective in ("p50", "p99"):
        return float(np.percentile(np.concatenate(times), int(objective[1:])))
    return 1 / sum(1 / statistics.fmean(one) for one in times)
