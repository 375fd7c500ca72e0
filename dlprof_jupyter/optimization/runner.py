"""Builds, checks and races candidates, each in a worker of its own so that two can take turns."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from dlprof_jupyter.base.errors import ArgumentError, TrialError
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.optimization.equivalence import (
    EXACT,
    Record,
    Tolerance,
    difference_beyond_noise,
    is_finite,
    output_gap,
)
from dlprof_jupyter.optimization.fidelity import Answers, fidelity_of
from dlprof_jupyter.optimization.judge import Judge
from dlprof_jupyter.optimization.outcomes import Loss, Scores
from dlprof_jupyter.optimization.planner import Planner, answers, first_steps
from dlprof_jupyter.optimization.remedy import Choice, Footprint, NotApplicable, Remedy
from dlprof_jupyter.optimization.work_shares import Shares
from dlprof_jupyter.threads.step_copy import StepCopy, host_copy
from dlprof_jupyter.trials.candidate import Candidate
from dlprof_jupyter.trials.copying import Snapshot
from dlprof_jupyter.trials.gap import Gap
from dlprof_jupyter.trials.pool import Hosted, Pool
from dlprof_jupyter.trials.slicing import SlicedPair, suits_slices
from dlprof_jupyter.trials.timing import Round, in_turns

# A step that hangs is given up after this many times the untouched one's time, and a minute.
_PATIENCE = 30
_NUDGES = 3


class DifferentResults(Exception):
    pass


class NotOneStep(Exception):
    pass


@dataclass(eq=False)
class ReadyCopy:
    choices: tuple[Choice, ...]
    hosted: Hosted[StepCopy]
    setup_seconds: float = 0
    gap: Gap = field(default_factory=Gap)
    scores: Scores | None = None
    records: list[Record] = field(default_factory=list)
    loss: Loss | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(one.remedy.name for one in self.choices)


def tolerance_of(choices: Sequence[Choice]) -> Tolerance:
    return max([EXACT, *(one.tolerance for one in choices)])


class Runner:
    """With `longest_step`, in seconds, `original` raises NotOneStep for a whole job.

    Every copy, the original too, has the remedies that are `in_force`.
    """

    def __init__(
        self,
        pool: Pool,
        snapshot: Snapshot,
        judge: Judge | None,
        longest_step: float | None = None,
        in_force: Sequence[Choice] = (),
    ) -> None:
        self._pool, self._snapshot, self._judge = pool, snapshot, judge
        self._longest_step, self._in_force = longest_step, in_force
        self._planner = pool.host(partial(Planner, snapshot))
        self._reference: list[Record] = []
        self._nudged: dict[tuple[float, int], list[Record]] = {}
        self._answers: Answers | None = None
        self._ground: Sequence[Choice] = ()
        self._in_slices = False
        self.step_seconds = 0.0

    def original(self) -> ReadyCopy:
        """The untouched step. The other workers start meanwhile, before anything is timed."""
        copy = ReadyCopy((), self._host(()))
        try:
            self._planner.start(Planner.load)
            # What has run in a worker before has grown its heap, which hides page faults.
            self._pool.end_idle()
            copy.hosted.start(first_steps, self._longest_step)
            self._pool.start_spare(Planner(self._snapshot).load)
            self._reference, copy.setup_seconds = copy.hosted.result()
            if not self._reference:
                raise NotOneStep
            self._planner.result()
            self._shares, self._survey = self._planner.call(Planner.look_at_step)
            self._pool.await_spares()
            copy.hosted.call(StepCopy.warm_up)
            self.step_seconds, computing = copy.hosted.call(StepCopy.pace)
        except TrialError as error:
            advice = "" if self._pool.timeout else " Raise budget."
            raise TrialError(f"The copy of the step did not run. {error}{advice}") from error
        _check_comparable(self._reference[0])
        self._original = copy
        self._in_slices = suits_slices(self.step_seconds, computing)
        return copy

    @property
    def trains(self) -> bool:
        return self._survey.runs_backward

    def work_shares(self) -> Shares:
        return self._shares

    def work(self) -> object:
        """Equal for steps that call the model in the same way."""
        shapes = {key: one.shape for key, one in self._reference[0].items()}
        return shapes, self._survey.convolutions, self._survey.linears

    def settings_for(self, remedy: Remedy, kept: Sequence[Choice]) -> Any:
        """Raises NotApplicable."""
        found = self._planner.call(Planner.settings_for, remedy, [*self._in_force, *kept])
        if isinstance(found, NotApplicable):
            raise found
        return found

    def choice_of(self, remedy: Remedy, settings: Any, kept: Sequence[Choice] = ()) -> Choice:
        """Raises NotApplicable."""
        found: Any = self._planner.call(Planner.choice_of, remedy, settings, kept)
        if isinstance(found, NotApplicable):
            raise found
        return found  # type: ignore[no-any-return]

    def more_careful(self, choice: Choice, excess: float) -> Any:
        return self._planner.call(Planner.more_careful, choice, excess)

    def prepare(self, choices: Sequence[Choice], deadline: Deadline) -> ReadyCopy:
        """Builds a candidate, checks its results and warms it up."""
        copy = ReadyCopy(tuple(choices), hosted := self._host(choices))
        try:
            records, seconds = hosted.call(first_steps, timeout=deadline.left)
            tolerance = tolerance_of(choices)
            # Quality says nothing of what the model would learn. In inference it decides, later.
            if not tolerance.is_lossy or self.trains:
                self._compare(records, tolerance, deadline)
            elif not is_finite(records[0]):
                raise DifferentResults("an output is NaN")
            copy.records, copy.gap = records, output_gap(self._reference, records)
            started = time.perf_counter()
            hosted.call(StepCopy.warm_up, timeout=deadline.left)
        except (TrialError, DifferentResults):
            self.dismiss(copy)
            raise
        copy.setup_seconds = seconds + time.perf_counter() - started
        return copy

    def lost_quality(self, copy: ReadyCopy, deadline: Deadline) -> str | None:
        """In words. Scoring may take long, so this is asked only of a copy that is of use."""
        if not (tolerance := tolerance_of(copy.choices)).is_lossy:
            return None
        if self._judge and (scores := self._judge.scores(copy.choices)):
            before, after, lowest = copy.scores = scores
            size = abs(before) or 1
            copy.loss = Loss(
                "fall in your score", (before - after) / size, (before - lowest) / size
            )
            if after >= lowest:
                return None
            return (
                f"quality falls from {before:.4g} to {after:.4g}, where {lowest:.4g} is the least"
            )
        if self.trains:
            return None
        entries = self._survey.entries
        self._answers = self._answers or self._original.hosted.call(answers, entries)
        if found := fidelity_of(self._answers, copy.hosted.call(answers, entries)):
            measure, lost, limit = copy.loss = found.loss
            if found.is_conclusive:
                return (
                    f"{measure}: {lost:.1%}, where {limit:.0%} is allowed" if lost > limit else None
                )
        try:
            self._compare(copy.records, tolerance, deadline)
        except DifferentResults as words:
            copy.loss = Loss("difference", copy.gap.relative, tolerance.outputs)
            return str(words)
        return None

    def rounds(self, *pair: ReadyCopy) -> Round:
        patience = 60 + _PATIENCE * self.step_seconds
        for one in pair:
            # Its worker may have been killed, as for lack of memory.
            one.hosted.call(StepCopy.warm_up, timeout=patience + 3 * one.setup_seconds)
        self._pool.await_spares()
        first, second = (one.hosted for one in pair)
        if self._in_slices:
            sides = [(one.worker, one.bound(StepCopy.step)) for one in (first, second)]
            return SlicedPair(sides[0], sides[1], patience)
        return in_turns(
            lambda: first.call(StepCopy.mean_ms, timeout=patience),
            lambda: second.call(StepCopy.mean_ms, timeout=patience),
        )

    def footprint(self, copy: ReadyCopy, step_ms: float) -> Footprint:
        return Footprint(step_ms, copy.setup_seconds, copy.hosted.worker.resident_bytes())

    def dismiss(self, copy: ReadyCopy) -> None:
        if copy is not self._original:
            copy.hosted.release(not any(one.remedy.taints_process for one in copy.choices))

    def change_ground(self, ground: Sequence[Choice], copy: ReadyCopy) -> ReadyCopy:
        """Its twin and all later copies have these remedies too, without counting them."""
        self.dismiss(copy)
        self._ground = ground
        if not (ground or copy.choices):
            return self._original
        return replace(copy, hosted=self._host(copy.choices))

    def move_to_new_process(self, copy: ReadyCopy) -> None:
        """Earlier candidates have grown its heap, which hides page faults."""
        copy.hosted.release(reuse_worker=False)
        self._pool.end_idle()

    def _host(self, choices: Sequence[Choice]) -> Hosted[StepCopy]:
        every = (*self._in_force, *self._ground, *choices)
        marks = [one.remedy.name for one in every if one.remedy.lasting_effect]
        return host_copy(self._pool, self._snapshot, Candidate(every), marks)

    def _compare(self, records: list[Record], tolerance: Tolerance, deadline: Deadline) -> None:
        def nudged(seed: int) -> list[Record]:
            if (key := (tolerance.rounding, seed)) not in self._nudged:
                run = self._planner.call(Planner.nudged_steps, *key, timeout=deadline.left)
                self._nudged[key] = run
            return self._nudged[key]

        runs = map(nudged, range(_NUDGES if self.trains else 1))
        if words := difference_beyond_noise(self._reference, records, tolerance, runs):
            raise DifferentResults(words)


def _check_comparable(record: Record) -> None:
    if not any(kind in ("output", "gradient") for kind, _ in record):
        raise ArgumentError(
            "The step neither calls the model nor returns a tensor or a number, so results could "
            "not be compared. Return the loss or the output."
        )
    if not is_finite(record):
        raise ArgumentError("The step gives NaN as it is, so results could not be compared.")
