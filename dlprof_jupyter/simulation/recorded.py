"""One step of a profile, and the steps that lead up to it, as a graph for each rank."""

from collections.abc import Iterator
from statistics import median

import pandas as pd

from dlprof_jupyter.base.errors import ArgumentError, DlprofError
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.simulation.collectives import Network, fit_curves
from dlprof_jupyter.simulation.dependencies import Timed, linked
from dlprof_jupyter.simulation.reading import StepReader, ranks_of, whole_run, whole_steps
from dlprof_jupyter.simulation.tasks import ORIGIN, Program, Run, Task

# A what-if also changes how much work the step inherits, so earlier steps are played with it.
_STEPS_BEFORE = 3


class RecordedSteps:
    def __init__(self, profile: ProfileData, wanted: int | None = None) -> None:
        if not profile.events["kind"].isin(("op", "label", "runtime")).any():
            raise DlprofError(f"{profile.name} holds no operators, so their order is unknown.")
        self.ranks = ranks_of(profile)
        self.world_size = max(profile.environment.world_size or 1, len(self.ranks))
        self.is_whole_trace = profile.source == "trace" and profile.steps.empty
        steps_of = whole_run if self.is_whole_trace else whole_steps
        tables = [
            steps_of(profile, rank).drop_duplicates("step").set_index("step") for rank in self.ranks
        ]
        lengths = pd.concat([table["total_ms"] for table in tables], axis=1, join="inner")
        self.numbers: list[int] = sorted(lengths.index[lengths.min(axis=1) > 0])
        if not self.numbers:
            shared = " that all ranks share" if len(self.ranks) > 1 else ""
            raise DlprofError(
                f"{profile.name} holds no recorded step{shared}. Mark "
                "steps with the profiler's step(), or record with full=True."
            )
        if wanted is not None and wanted not in self.numbers:
            raise ArgumentError(
                f"step must be a recorded step, one of {self.numbers[:20]}, not {wanted}."
            )
        rows = dict(zip(lengths.index, lengths.to_numpy().tolist(), strict=True))
        usual = {number: median(rows[number]) for number in self.numbers}
        middle = median(usual.values())
        # A later step has others to lead up to it.
        later = self.numbers[:0:-1] or self.numbers
        nearest = min(later, key=lambda number: round(abs(usual[number] - middle), 6))
        self.chosen = first = int(nearest if wanted is None else wanted)
        while first > self.chosen - _STEPS_BEFORE and first - 1 in self.numbers:
            if any(table["start_ms"][first - 1] >= table["start_ms"][first] for table in tables):
                break
            first -= 1
        self.rank_ms: list[float] = rows[self.chosen]
        self.measured_ms = median(self.rank_ms)
        self.runs: list[Run] = []
        timed = []
        for rank, table, ms in zip(self.ranks, tables, self.rank_ms, strict=True):
            starts = table["start_ms"][list(range(first, self.chosen + 1))].tolist()
            reader = StepReader(profile, rank, starts[0], starts[-1] + ms)
            timed.append(reader.read())
            self.runs.append(linked(timed[-1], [*starts, starts[-1] + ms]))
        self.on_gpu = reader.on_gpu
        self.ranks_meet = _meet(self.runs, timed)

    def every_program(self) -> Iterator[Program]:
        return (program for run in self.runs for program in run[1:])

    def network(self) -> Network | None:
        calls = [[task for step in run[1:] for task in collectives_of(step)] for run in self.runs]
        samples = [
            (same[0].name, same[0].message_bytes, median(task.ms for task in same))
            for same in zip(*(calls if self.ranks_meet else calls[:1]), strict=False)
        ]
        if not samples or self.world_size < 2:
            return None
        return Network(self.world_size, fit_curves(samples), "from the profile", _samples=samples)


def collectives_of(program: Program) -> list[Task]:
    return [task for task in program if task.kind == "collective"]


def _meet(runs: list[Run], timed: list[list[Timed]]) -> bool:
    """Matches the ranks' collectives in order, and takes the wait for the last rank out of each.

    Hosts' clocks need not agree: the ranks are aligned by the ends of their collectives.
    """
    calls = []
    for run, events in zip(runs, timed, strict=True):
        by_key = {one.task.key: one for one in events}
        calls.append([by_key[task.key] for step in run[1:] for task in collectives_of(step)])
    matched = len(set(map(len, calls))) == 1
    meetings = list(zip(*calls, strict=True)) if matched else []
    began = [next(task for task in run[0] if task.key is None).after[0][1] for run in runs]
    shifts = [
        median([same[0].end - same[place].end for same in meetings] or [began[0] - began[place]])
        for place in range(len(runs))
    ]
    for run, shift in zip(runs, shifts, strict=True):
        for task in (task for program in run for task in program if task.after):
            task.after = tuple((key, ms + shift if key == ORIGIN else ms) for key, ms in task.after)
    for same in meetings:
        last = max(one.start + shift for one, shift in zip(same, shifts, strict=True))
        lengths = [one.end + shift - last for one, shift in zip(same, shifts, strict=True)]
        # A rank that was done before another began did not wait for it.
        if min(lengths) > 0:
            for one, ms in zip(same, lengths, strict=True):
                one.task.ms, one.task.meets = ms, True
    return matched
