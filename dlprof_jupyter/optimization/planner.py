"""In a worker: finds each remedy's settings, and what the untouched step computes."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial

from dlprof_jupyter.optimization.changes import remedies_on
from dlprof_jupyter.optimization.equivalence import Record, nudge, record_steps
from dlprof_jupyter.optimization.fidelity import Answers, answers_of
from dlprof_jupyter.optimization.one_step import WholeJob, stopping_a_job
from dlprof_jupyter.optimization.remedy import Choice, NotApplicable, Remedy, RemedyGaveUp, Stage
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey, survey
from dlprof_jupyter.optimization.work_shares import Shares, work_shares
from dlprof_jupyter.threads.step_copy import StepCopy
from dlprof_jupyter.trials.copying import Snapshot


class Planner:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._surveyed: tuple[list[str], Subject, Survey] | None = None
        self._in_force: set[str] = set()

    def load(self) -> None:
        """Imports what the step needs."""
        self._snapshot.restore()

    def look_at_step(self) -> tuple[Shares, Survey]:
        subject, found = self._survey([])
        self._in_force = remedies_on(subject.model)
        return work_shares(subject.step), found

    def settings_for(self, remedy: Remedy, kept: Sequence[Choice]) -> object:
        """For one more remedy on top of those; or a NotApplicable."""
        if remedy.name in self._in_force:
            return NotApplicable("it is applied already")
        # A remedy that times its layers should meet them as they would be.
        return self._beside(kept, remedy.plan, remedy.stage not in (Stage.ENGINE, Stage.GRAPH))

    def choice_of(self, remedy: Remedy, settings: object, kept: Sequence[Choice]) -> object:
        """Or a NotApplicable."""
        prepare = partial(remedy.prepared, settings=settings)
        return self._beside(kept, prepare, remedy.compares_with_others(settings))

    def more_careful(self, choice: Choice, excess: float) -> object:
        care = partial(choice.remedy.more_careful, settings=choice.settings, excess=excess)
        return self._beside([], care, False)

    def nudged_steps(self, by: float, seed: int = 0) -> list[Record]:
        nudge(subject := self._copy(), by, seed)
        return record_steps(subject)

    def _beside(
        self, kept: Sequence[Choice], ask: Callable[[Subject, Survey], object], in_force: bool
    ) -> object:
        subject, found = self._survey([one for one in kept if one.remedy.stage is Stage.GRADIENTS])
        try:
            wanted = (one for one in kept if in_force or one.remedy.stage is Stage.GRADIENTS)
            with _applied([one for one in wanted if not one.remedy.taints_process], subject):
                return ask(subject, found)
        except NotApplicable as reason:
            return reason

    def _survey(self, first: list[Choice]) -> tuple[Subject, Survey]:
        names = [one.remedy.name for one in first]
        if self._surveyed is None or self._surveyed[0] != names:
            with _applied(first, subject := self._copy()):
                self._surveyed = (names, subject, survey(subject))
        return self._surveyed[1:]

    def _copy(self) -> Subject:
        return Subject(*self._snapshot.restore())


def first_steps(copy: StepCopy, longest: float | None = None) -> tuple[list[Record], float]:
    """What they compute, and the seconds until the copy is ready to be timed.

    With `longest`, there are no records if the function turns out to be a whole job.
    """
    started = time.perf_counter()

    def step() -> object:
        with nullcontext() if longest is None else stopping_a_job(copy.objects[1], longest):
            began, result = time.perf_counter(), copy.step()
        copy.note_step_ms(1e3 * (time.perf_counter() - began))
        return result

    records = []
    with warnings.catch_warnings(), suppress(WholeJob):
        warnings.simplefilter("error", RemedyGaveUp)
        records = record_steps(Subject(step, *copy.objects[1:]))
    return records, time.perf_counter() - started


def answers(copy: StepCopy, entries: Sequence[str]) -> Answers:
    return answers_of(Subject(*copy.objects), entries)


@contextmanager
def _applied(choices: Sequence[Choice], subject: Subject) -> Iterator[None]:
    with ExitStack() as changes:
        for choice in choices:
            changes.enter_context(choice.apply_to(subject))
        yield
