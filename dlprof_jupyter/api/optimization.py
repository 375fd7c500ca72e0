"""`dl.optimize`."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd
import torch
from torch import nn

from dlprof_jupyter.api.result import Result
from dlprof_jupyter.base.errors import DlprofWarning
from dlprof_jupyter.capture.model_identity import identity_of
from dlprof_jupyter.optimization.catalogue import applied, lasting_effects
from dlprof_jupyter.optimization.changes import Changes
from dlprof_jupyter.optimization.code import code_for
from dlprof_jupyter.optimization.outcomes import Trial
from dlprof_jupyter.optimization.report import OptimizationReport, optimizations
from dlprof_jupyter.optimization.search import search_remedies
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.views.blocks import Block
from dlprof_jupyter.views.optimization import summary


def optimize(
    step: Callable[[], Any],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    budget: float = 300,
    allow: Iterable[str] = (),
) -> "Optimization":
    """Find the remedies that make `step` faster without changing its results.

    Everything runs on copies in worker processes; nothing changes before `.apply()`. `allow` names
    remedies that change more than speed, such as "bf16" and "int8", which cost precision.
    """
    given = Subject(step, model, optimizer)
    subject = given.unwrapped()
    found = search_remedies(subject, budget, allow)
    report = OptimizationReport(found, code_for(given, found.plan), identity_of(model))
    # The panel keeps many reports, and an artifact can be as large as the model.
    optimizations.publish(report._replace(found=found._replace(artifacts={})))
    return Optimization(subject, report)


class Optimization(Result):
    """What `optimize` found.

    `remedies` are those that `apply` applies. `speedup` is the original's step time over the
    winner's, or 1 if nothing was kept, and `interval` is its 95% interval.
    """

    def __init__(self, subject: Subject, report: OptimizationReport) -> None:
        found = report.found
        proof = found.proof if found.plan else None
        self._subject, self._report, self._plan = subject, report, found.plan
        self._changes: Changes | None = None
        self.remedies = tuple(found.plan)
        self.speedup = proof.ratio if proof else 1.0
        self.interval = (proof.low, proof.high) if proof else (1.0, 1.0)
        self.code, self.tolerance, self.notes = report.code, found.tolerance, found.notes

    @property
    def trials(self) -> pd.DataFrame:
        """Each row is timed against the remedies in `against`, or the original if that is empty."""
        columns = "remedies against outcome speedup low high before_ms after_ms detail"
        return pd.DataFrame(map(_row, self._report.found.trials), columns=columns.split())

    def apply(self) -> None:
        """Puts the remedies to work on your own objects. A second call does nothing."""
        if self._changes is None:
            self._changes = applied(self._subject, self._plan, self._report.found.artifacts)

    def undo(self) -> None:
        """Takes the remedies out again. What has been learnt since `apply` stays."""
        changes, self._changes = self._changes, None
        if changes is not None:
            changes.close()
            for message in lasting_effects(self._plan):
                warnings.warn(message, DlprofWarning, stacklevel=2)

    def _summary(self) -> Iterable[Block]:
        return summary(self._report)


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
