"""The workers of one search. The untouched step has its own, and each candidate is in
another than the best so far, so that the two can take turns.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from dlprof_jupyter.base.errors import ArgumentError, TrialError
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.machine.allocator import KEEP_MEMORY, keeps_memory
from dlprof_jupyter.optimization import copies
from dlprof_jupyter.optimization.catalogue import COMPILERS, LOSSY, Plan
from dlprof_jupyter.optimization.equivalence import (
    EXACT,
    LOW_PRECISION,
    Record,
    Tolerance,
    difference,
    is_finite,
)
from dlprof_jupyter.trials.copying import Snapshot
from dlprof_jupyter.trials.slicing import SlicedPair, suits_slices
from dlprof_jupyter.trials.timing import Round, Timer, in_turns
from dlprof_jupyter.trials.worker import Worker

# A step that hangs is given up after this many times the untouched one's time, and a minute.
_PATIENCE = 30


class DifferentResults(Exception):
    pass


@dataclass(eq=False)
class Entrant:
    number: int
    plan: Plan
    worker: Worker
    setup_seconds: float


def tolerance_of(plan: Plan) -> Tolerance:
    return LOW_PRECISION if plan.keys() & set(LOSSY) else EXACT


class Arena(ExitStack):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot, self._numbers = snapshot, count()
        self._environment = KEEP_MEMORY if keeps_memory() else {}
        self._records: dict[tuple[float, bool], Record] = {}
        self._idle: list[Worker] = []
        self._planner: Worker | None = None
        self._in_slices = False
        self.step_seconds = 0.0

    def start(self, deadline: Deadline) -> Entrant:
        """The untouched step."""
        own = self._new_worker()
        # They start up while nothing is being timed.
        self._idle = [self._new_worker()]
        for worker in (*self._idle, self._worker()):
            worker.start(copies.load, self._snapshot)
        try:
            record, seconds = own.call(copies.build, -1, self._snapshot, {}, timeout=deadline.left)
            for worker in (*self._idle, self._worker()):
                worker.result(deadline.left)
            seconds += own.call(copies.settle, -1, timeout=deadline.left)
            self.step_seconds, computing = own.call(copies.pace_of, -1, timeout=deadline.left)
        except TrialError as error:
            advice = "" if deadline.left else " Raise budget."
            raise TrialError(f"The copy of the step did not run. {error}{advice}") from error
        _check_comparable(record)
        self._records[0, False] = record
        self._in_slices = suits_slices(self.step_seconds, computing)
        return Entrant(-1, {}, own, seconds)

    def settings_for(self, name: str, plan: Plan, deadline: Deadline) -> Any:
        arguments = (name, self._snapshot, plan)
        return self._worker().call(copies.settings_for, *arguments, timeout=deadline.left)

    def enter(self, plan: Plan, deadline: Deadline) -> Entrant:
        """Builds a candidate, checks its results and warms it up."""
        self._idle = [worker for worker in self._idle if worker.alive]
        worker = self._idle.pop() if self._idle else self._new_worker()
        entrant = Entrant(number := next(self._numbers), plan, worker, 0)
        try:
            record, seconds = worker.call(
                copies.build, number, self._snapshot, plan, timeout=deadline.left
            )
            if (words := self._departure(plan, record, deadline)) is not None:
                raise DifferentResults(words)
            seconds += worker.call(copies.settle, number, timeout=deadline.left)
        except (TrialError, DifferentResults):
            self.dismiss(entrant)
            raise
        entrant.setup_seconds = seconds
        return entrant

    def rounds(self, first: Entrant, second: Entrant) -> Round:
        patience = 60 + _PATIENCE * self.step_seconds
        if self._in_slices:
            sides = [(one.worker, partial(copies.run_step, one.number)) for one in (first, second)]
            return SlicedPair(sides[0], sides[1], patience)

        def timer(one: Entrant) -> Timer:
            return partial(one.worker.call, copies.timed_block, one.number, timeout=patience)

        return in_turns(timer(first), timer(second))

    def dismiss(self, entrant: Entrant) -> None:
        if not entrant.plan or not entrant.worker.alive:
            return
        # A compiler leaves threads and caches behind.
        if entrant.plan.keys() & set(COMPILERS):
            entrant.worker.close()
        else:
            entrant.worker.call(copies.discard, entrant.number)
            self._idle.append(entrant.worker)

    def renew(self) -> None:
        """Ends the idle workers: a heap keeps its history, and the allocator its settings."""
        while self._idle:
            self._idle.pop().close()

    def _departure(self, plan: Plan, record: Record, deadline: Deadline) -> str | None:
        tolerance = tolerance_of(plan)

        def compared(candidate: Record, without_dropout: bool) -> str | None:
            reference = self._untouched(0, without_dropout, deadline)
            if difference(reference, candidate, tolerance) is None:
                return None
            nudged = self._untouched(tolerance.rounding, without_dropout, deadline)
            return difference(reference, candidate, tolerance, nudged)

        words = compared(record, False)
        if words and "channels_last" in plan and not plan.keys() & set(COMPILERS):
            # Dropout draws its mask in the order of memory, so another layout gets another mask.
            return compared(self._first_step(plan, 0, True, deadline), True)
        return words

    def _untouched(self, nudge_by: float, without_dropout: bool, deadline: Deadline) -> Record:
        if (key := (nudge_by, without_dropout)) not in self._records:
            self._records[key] = self._first_step({}, *key, deadline)
        return self._records[key]

    def _first_step(self, plan: Plan, by: float, no_dropout: bool, deadline: Deadline) -> Record:
        arguments = (self._snapshot, plan, by, no_dropout)
        return self._worker().call(copies.first_step, *arguments, timeout=deadline.left)

    def _worker(self) -> Worker:
        """For surveys and checks, whose time does not count."""
        if self._planner is None or not self._planner.alive:
            self._planner = self._new_worker()
        return self._planner

    def _new_worker(self) -> Worker:
        return self.enter_context(Worker(self._environment))


def _check_comparable(record: Record) -> None:
    if not any(kind in ("output", "gradient") for kind, _ in record):
        raise ArgumentError(
            "The step neither calls the model nor returns a tensor or a number, so results could "
            "not be compared. Return the loss or the output."
        )
    if not is_finite(record):
        raise ArgumentError("The step gives NaN as it is, so results could not be compared.")
