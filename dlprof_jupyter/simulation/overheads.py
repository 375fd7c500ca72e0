"""The host's time around its launches.

T1 lies between two operators, T2 before an operator's first launch and T3 after its last. T4 is
the launch call. T5 lies between two launches, or is the whole of an operator that launches nothing.
"""

from collections.abc import Iterable
from dataclasses import replace
from statistics import median

import numpy as np
from scipy.optimize import nnls

from dlprof_jupyter.simulation.tasks import KERNEL_GAP_MS, ON_HOST, ORIGIN, Program, Task

TYPES = ("T1", "T2", "T3", "T4", "T5")
NESTED = "nested"
# Longer intervals are the user's own work, such as loading data, and carry over to no other model.
_LONGEST_GENERAL_MS = 1.0


Overheads = dict[str, float]
"""Milliseconds for each type, and for each event that begins within an interval."""


def with_overheads(program: Program, overheads: Overheads) -> Program:
    """Nothing remains of the step's own host times, or of its delays on the device."""

    def changed(task: Task) -> Task:
        after = tuple((key, delay if key == ORIGIN else 0.0) for key, delay in task.after)
        if task.kind == "overhead" and task.name in TYPES:
            ms = overheads[task.name] + task.nested * overheads[NESTED]
            return replace(task, ms=ms, after=after)
        return task if task.kind in ON_HOST else replace(task, after=after, gap=KERNEL_GAP_MS)

    return [changed(task) for task in program]


def overheads_of(steps: Iterable[Program]) -> Overheads:
    tasks = (task for program in steps for task in program if task.name in TYPES)
    usual = [task for task in tasks if task.ms < _LONGEST_GENERAL_MS and task.phase != "data"]
    terms = [[*(task.name == name for name in TYPES), task.nested] for task in usual]
    if not terms:
        return dict.fromkeys((*TYPES, NESTED), 0.0)
    fitted = nnls(np.array(terms, float), np.array([task.ms for task in usual]))[0]
    return dict(zip((*TYPES, NESTED), fitted.tolist(), strict=True))


def pooled(traces: Iterable[Overheads]) -> Overheads:
    """What several traces have in common: the median of each figure."""
    figures = list(traces)
    return {name: median(one[name] for one in figures) for name in (*TYPES, NESTED)}


# `pooled` over five public traces, as `python -m benchmarks.gpu_traces FOLDER` prints it. The
# page on simulation names them. They were taken under the profiler, and include its cost.
SHARED = {"T1": 0.0162, "T2": 0.002, "T3": 0.005, "T4": 0.0054, "T5": 0.0033, NESTED: 0.0033}
