"""Tunes the threads for a cell, which may be one step or a whole loop."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.base.progress import Deadline, checked_budget
from dlprof_jupyter.jobs.scouting import Scout
from dlprof_jupyter.jobs.search import outermost_models
from dlprof_jupyter.optimization.step_search import pool_like_the_caller
from dlprof_jupyter.threads.report import TuningReport
from dlprof_jupyter.threads.tuning import (
    DEFAULT_BUDGET,
    announce_tuning,
    check_objective,
    fits,
    tune_copy,
)
from dlprof_jupyter.trials.copying import Snapshot, snapshot_of
from dlprof_jupyter.trials.scratch import scratch_folder

# Shares of the budget.
_SCOUTING, _STAND_IN_STEP = 0.1, 1 / 150
_ON_A_STAND_IN = (
    "The cell is too long to repeat, so its busiest model was timed on a few of its batches. The "
    "times and the speed-up leave out loading data and the rest of the cell."
)


def tune_job(
    job: Callable[[], Any], *, budget: float = DEFAULT_BUDGET, objective: str = "time"
) -> TuningReport:
    budget, parts = checked_budget(budget), list[Any]()
    check_objective(objective)
    with snapshot_of(job, found=parts) as snapshot, scratch_folder() as folder:
        announce_tuning(budget)
        models = set(outermost_models(parts))
        positions = [place for place, part in enumerate(parts) if part in models]
        stand_in = _stand_in(snapshot, positions, budget, folder) if positions else None
        notes = [_ON_A_STAND_IN] if stand_in else []
        return tune_copy(stand_in or snapshot, Deadline(budget), objective, notes)


def _stand_in(job: Snapshot, positions: list[int], budget: float, folder: Path) -> Snapshot | None:
    """None if the job is best timed as it is."""
    with pool_like_the_caller(Deadline(budget)) as pool:
        scout = pool.host(partial(Scout, job, positions))
        try:
            seen = scout.call(Scout.look, _SCOUTING * budget)
            if not seen.models or (seen.has_ended and seen.models[0].rounds == 1):
                return None
            if (
                seen.has_ended
                and fits(3 * sum(seen.spans), budget)
                and scout.call(Scout.runs_again)
            ):
                return None
            copy, _ = scout.call(Scout.stand_in, seen.models[0].position, _STAND_IN_STEP * budget)
        except TrialError as error:
            raise TrialError(f"The copy of the cell did not run. {error}") from error
        return copy.moved_to(folder / "stand-in.pt")
