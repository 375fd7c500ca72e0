"""The steps of a profile as programs, and one of them made ready to be predicted."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from dlprof_jupyter.analysis.step_times import steady_steps
from dlprof_jupyter.base.errors import ArgumentError, DlprofError
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.simulation.collectives import Network, fit_curves
from dlprof_jupyter.simulation.overheads import Overheads, overheads_of
from dlprof_jupyter.simulation.reading import StepReader, of_rank, ranks_of, whole_steps
from dlprof_jupyter.simulation.tasks import Program, Task

_MOST_STEPS = 9


class RecordedSteps:
    def __init__(self, profile: ProfileData, wanted: int | None = None) -> None:
        _check(profile)
        self._profile = profile
        self.ranks = ranks_of(profile)
        tables = [
            whole_steps(profile, rank).drop_duplicates("step").set_index("step")
            for rank in self.ranks
        ]
        common = sorted(set.intersection(*(set(table.index) for table in tables)))
        if not common:
            shared = " that all ranks share" if len(self.ranks) > 1 else ""
            raise DlprofError(
                f"{profile.name} holds no recorded step{shared}. Mark "
                "steps with the profiler's step(), or record with full=True."
            )
        if wanted is not None and wanted not in common:
            raise ArgumentError(
                f"step must be a recorded step, one of {common[:20]}, not {wanted}."
            )
        self.chosen = common[len(common) // 2] if wanted is None else wanted
        self.numbers = sorted(sorted(common, key=lambda n: abs(n - self.chosen))[:_MOST_STEPS])
        readers = [StepReader(profile, rank) for rank in self.ranks]
        self.on_gpu = readers[0].on_gpu
        self.programs: dict[int, list[Program]] = {}
        self.measured_ms: dict[int, float] = {}
        self.rank_ms = [float(table["total_ms"][self.chosen]) for table in tables]
        for number in self.numbers:
            rows = [table.loc[number] for table in tables]
            programs = [
                reader.program(row["start_ms"], row["start_ms"] + row["total_ms"])
                for reader, row in zip(readers, rows, strict=True)
            ]
            self.programs[number] = _without_waiting_for_peers(programs)
            self.measured_ms[number] = median(float(row["total_ms"]) for row in rows)
        if not any(task.kind in ("kernel", "work") for task in self.programs[self.chosen][0]):
            raise DlprofError(f"Step {self.chosen} of {profile.name} runs no operator or kernel.")
        self.world_size = max(profile.environment.world_size or 1, len(self.ranks))

    def every_program(self) -> Iterator[Program]:
        return (program for programs in self.programs.values() for program in programs)

    def others(self, number: int) -> list[int]:
        return [other for other in self.numbers if other != number]

    def held_out(self, number: int, shared: Overheads | None) -> list[Program]:
        """The step with its host times taken from `shared`, or else from the other steps."""
        ready = []
        for place, program in enumerate(self.programs[number]):
            others = [self.programs[other][place] for other in self.others(number)]
            if len(self.ranks) < self.world_size:
                program = _with_usual_collectives(program, others)
            ready.append((shared or overheads_of(others or [program])).applied(program))
        return ready

    def unprofiled_ms(self) -> float:
        """The usual step of a sampled run while nothing was being recorded, or NaN."""
        steps = steady_steps(of_rank(self._profile.steps, self.ranks[0]))
        return math.nan if steps["recorded"].any() else float(steps["total_ms"].median())

    def network(self) -> Network | None:
        samples = [
            (task.name, task.message_bytes, task.ms)
            for programs in self.programs.values()
            for task in collectives_of(programs[0])
        ]
        if not samples or self.world_size < 2:
            return None
        return Network(self.world_size, fit_curves(samples), "from the profile", _samples=samples)


def collectives_of(program: Program) -> list[Task]:
    return [task for task in program if task.kind == "collective"]


def _check(profile: ProfileData) -> None:
    events = profile.events
    kinds = set(events["kind"].unique())
    if "op" not in kinds:
        raise DlprofError(f"{profile.name} holds no operators, so their order is unknown.")
    if "kernel" in kinds and events["launch"].isna().all():
        raise DlprofError(
            f"{profile.name} does not say when its kernels were launched. Load the trace that "
            "torch.profiler's export_chrome_trace writes."
        )
    if "kernel" not in kinds and events["name"].str.startswith("nccl:", na=False).any():
        raise DlprofError(f"{profile.name} ran on a GPU, but holds none of its kernels.")


def _retimed(program: Program, times: list[float]) -> Program:
    left = iter(times)
    return [replace(task, ms=next(left)) if task.kind == "collective" else task for task in program]


def _without_waiting_for_peers(programs: list[Program]) -> list[Program]:
    """The rank that comes last to a collective waits for nobody, so its time is the transfer's."""
    calls = [collectives_of(program) for program in programs]
    if len(set(map(len, calls))) > 1:
        return programs
    shortest = [min(task.ms for task in same) for same in zip(*calls, strict=True)]
    return [_retimed(program, shortest) for program in programs]


def _with_usual_collectives(program: Program, others: list[Program]) -> Program:
    """With ranks missing, a collective's time holds a wait for them; other steps say how long."""
    names = [task.name for task in collectives_of(program)]
    alike = [one for one in map(collectives_of, others) if [task.name for task in one] == names]
    if not alike:
        return program
    return _retimed(
        program, [median(task.ms for task in same) for same in zip(*alike, strict=True)]
    )
