"""What `dl.optimize` gives."""

import math
import warnings
from dataclasses import dataclass, field

import pandas as pd

from dlprof_jupyter.base.errors import DlprofWarning
from dlprof_jupyter.optimization.catalogue import applied
from dlprof_jupyter.optimization.outcomes import Plan, Trial
from dlprof_jupyter.optimization.subject import Changes, Subject
from dlprof_jupyter.reports import Shown
from dlprof_jupyter.trials.timing import Speedup


@dataclass(eq=False, repr=False, kw_only=True)
class Optimization(Shown):
    _view = "optimization.summary"

    _subject: Subject
    _plan: Plan
    _proof: Speedup | None
    _tried: list[Trial]
    code: str
    tolerance: str
    notes: list[str]
    _changes: Changes | None = field(default=None, init=False)

    @property
    def remedies(self) -> tuple[str, ...]:
        """Those that `apply` applies."""
        return tuple(self._plan)

    @property
    def speedup(self) -> float:
        """The original's step time over the winner's; 1 if nothing was kept."""
        return self._proof.ratio if self._plan and self._proof else 1.0

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `speedup`."""
        return (self._proof.low, self._proof.high) if self._plan and self._proof else (1.0, 1.0)

    @property
    def trials(self) -> pd.DataFrame:
        """Each row is timed against the remedies in `against`, or the original if that is empty."""
        columns = "remedies against outcome speedup low high before_ms after_ms detail"
        return pd.DataFrame(map(_row, self._tried), columns=columns.split())

    def apply(self) -> None:
        """Changes the model, the optimizer and the step in place. A second call does nothing."""
        if self._changes is None:
            self._changes = applied(self._subject, self._plan)

    def undo(self) -> None:
        """Takes the remedies out again. What has been learnt since `apply` stays."""
        changes, self._changes = self._changes, None
        if changes is not None:
            changes.close()
            if "allocator" in self._plan:
                message = "The allocator settings stay in force until the process is restarted."
                warnings.warn(message, DlprofWarning, stacklevel=2)


def _row(trial: Trial) -> tuple[object, ...]:
    t = trial.timing
    figures = (t.ratio, t.low, t.high, t.baseline_ms, t.candidate_ms) if t else (math.nan,) * 5
    return (
        "+".join(trial.remedies),
        "+".join(trial.against),
        str(trial.outcome),
        *figures,
        trial.detail,
    )
