"""Worker processes that hold copies of a step, and the cost of a setting measured on them."""

import math
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.machine.memory import free_bytes
from dlprof_jupyter.machine.topology import Topology
from dlprof_jupyter.threads import replica
from dlprof_jupyter.threads.report import ProcessOption, Setting
from dlprof_jupyter.trials.copying import Snapshot
from dlprof_jupyter.trials.worker import Worker

_BLOCK_SECONDS = {"time": 0.1, "p50": 0.15, "p99": 0.4, "throughput": 0.15}
_MEMORY_SHARE = 0.6
# A step that never ends is given up after the budget and this long, which leaves time to compile.
_GRACE_SECONDS = 120


class Bench(ExitStack):
    """For serving objectives, a setting is measured with as many replicas as fill the cores."""

    def __init__(
        self,
        snapshot: Snapshot,
        objective: str,
        topology: Topology,
        deadline: Deadline,
        on_block: Callable[[], object],
        option: ProcessOption | None = None,
    ) -> None:
        super().__init__()
        self._snapshot, self._objective, self._topology = snapshot, objective, topology
        self._deadline, self._on_block, self._option = deadline, on_block, option
        self._workers: list[Worker] = []
        self.most_replicas = 1
        self.is_shared = objective != "time"
        self.fewest_steps = math.inf
        self.was_learning = False

    def start_replicas(self, setting: Setting) -> None:
        """As many as any setting needs, so that starting them is no part of the search's time."""
        if self._objective != "time":
            self._grow(self.replicas(Setting(1, setting.inter)), setting)

    def first_worker(self, setting: Setting) -> Worker:
        if not self._workers:
            self._grow(1, setting)
            if self._objective != "time":
                room = _MEMORY_SHARE * free_bytes()
                self.most_replicas += int(room / self._workers[0].resident_bytes())
        return self._workers[0]

    def replicas(self, setting: Setting) -> int:
        return max(1, min(self._topology.usable // setting.cores, self.most_replicas))

    def measure(self, setting: Setting) -> float:
        self.first_worker(setting)
        count = self.replicas(setting)
        self._grow(count, setting)
        workers = self._workers[:count]
        for place, worker in enumerate(workers):
            cpus = self._cpus(place, count, setting.cores)
            worker.start(replica.prepare, setting, cpus, self._deadline.left)
        self.was_learning |= not all(self._results(workers))
        for worker in workers:
            worker.start(replica.block, _BLOCK_SECONDS[self._objective], self.is_shared)
        times = self._results(workers)
        self.fewest_steps = min(self.fewest_steps, sum(map(len, times)))
        return cost_of(times, self._objective)

    def _cpus(self, place: int, count: int, threads: int) -> list[int] | None:
        # Under a quota, the other cores belong to other people, who may be busy on any of them.
        if self._objective == "time" or self._topology.usable < len(self._topology.cores):
            return None
        cores = self._topology.in_order()
        mine = cores if count == 1 else cores[place * threads : (place + 1) * threads]
        return [cpu for core in mine for cpu in core.cpus]

    def _grow(self, count: int, setting: Setting) -> None:
        option = self._option or ProcessOption("", "")
        torch_inter = option.torch_inter or torch.get_num_interop_threads()
        new = [
            self.enter_context(Worker(option.environment))
            for _ in range(count - len(self._workers))
        ]
        for worker in new:
            worker.start(replica.load, self._snapshot, setting, torch_inter)
        self._results(new)
        self._workers += new

    def _results(self, workers: list[Worker]) -> list[Any]:
        results = [worker.result(self._deadline.seconds + _GRACE_SECONDS) for worker in workers]
        self._on_block()
        return results


def cost_of(times: list[list[float]], objective: str) -> float:
    """From each replica's step times. Always milliseconds, and lower is better."""
    if objective in ("p50", "p99"):
        return float(np.percentile(np.concatenate(times), int(objective[1:])))
    return 1 / sum(1 / statistics.fmean(one) for one in times)
