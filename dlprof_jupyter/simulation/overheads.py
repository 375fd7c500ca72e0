"""The host's time around its launches.

T1 lies between two operators, T2 before an operator's first launch and T3 after its last. T4 is
the launch call. T5 lies between two launches, or is the whole of an operator that launches nothing.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median

import numpy as np
from scipy.optimize import nnls

from dlprof_jupyter.simulation.tasks import Program, Task

TYPES = ("T1", "T2", "T3", "T4", "T5")
NESTED = "nested"
# Longer intervals are the user's own work, such as loading data, and carry over to no other model.
_LONGEST_GENERAL_MS = 1.0


@dataclass(frozen=True)
class Overheads:
    general: dict[str, float]
    """Milliseconds for each type, and for each event that begins within an interval."""
    specific: dict[Hashable, float] = field(default_factory=dict)

    def applied(self, program: Program) -> Program:
        """Every overhead is replaced, so nothing remains of the step's own host times."""
        return [
            replace(task, ms=self._ms(task)) if task.kind == "overhead" else task
            for task in program
        ]

    def _ms(self, task: Task) -> float:
        known = self.specific.get(_key(task))
        general = self.general[task.name] + task.nested * self.general[NESTED]
        return general if known is None else known


def overheads_of(steps: Sequence[Program]) -> Overheads:
    """Means within a step, which keep its total; then the median over steps, which drops stalls."""
    by_key: dict[Hashable, list[float]] = defaultdict(list)
    for program in steps:
        in_step = defaultdict(list)
        for task in _measured(program):
            in_step[_key(task)].append(task.ms)
        for key, times in in_step.items():
            # A launch also blocks while the device's queue is full, which is no overhead.
            by_key[key].append(median(times) if key[0] == "T4" else fmean(times))
    general = _general([task for program in steps for task in _measured(program)])
    return Overheads(general, {key: median(times) for key, times in by_key.items()})


def pooled(traces: Iterable[Overheads]) -> Overheads:
    """What several traces have in common: the median of each general figure."""
    figures = [one.general for one in traces]
    return Overheads({name: median(one[name] for one in figures) for name in (*TYPES, NESTED)})


def _measured(program: Program) -> Iterable[Task]:
    return (task for task in program if task.kind == "overhead" and not np.isnan(task.ms))


def _key(task: Task) -> tuple[str, str, str, int]:
    return task.name, task.path[0] if task.path else "", task.context, task.nested


def _general(tasks: list[Task]) -> dict[str, float]:
    usual = [task for task in tasks if task.ms < _LONGEST_GENERAL_MS and task.phase != "data"]
    figures = dict.fromkeys((*TYPES, NESTED), 0.0)
    if usual:
        terms = [[*(task.name == name for name in TYPES), task.nested] for task in usual]
        fitted = nnls(np.array(terms, float), np.array([task.ms for task in usual]))[0]
        figures = dict(zip(figures, fitted.tolist(), strict=True))
    return figures


# `pooled` over five public traces, as `python -m benchmarks.gpu_traces FOLDER` prints it. The
# page on simulation names them. They were taken under the profiler, and include its cost.
SHARED = Overheads(
    {"T1": 0.0162, "T2": 0.002, "T3": 0.005, "T4": 0.0055, "T5": 0.0033, NESTED: 0.0033}
)
