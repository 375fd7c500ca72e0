"""`dl.optimize`."""

import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from dlprof_jupyter.api.result import Result
from dlprof_jupyter.base.errors import ArgumentError, DlprofWarning
from dlprof_jupyter.base.interrupts import brief_interrupts
from dlprof_jupyter.base.progress import Deadline, announce, progress_bar
from dlprof_jupyter.capture.expressions import Expressions
from dlprof_jupyter.capture.model_identity import identity_of
from dlprof_jupyter.jobs.search import Searched, search
from dlprof_jupyter.optimization.catalogue import REMEDIES, applied, lasting_effects
from dlprof_jupyter.optimization.changes import Changes
from dlprof_jupyter.optimization.code import code_for
from dlprof_jupyter.optimization.outcomes import SearchResult, Trial, notes_of
from dlprof_jupyter.optimization.report import ModelReport, OptimizationReport, optimizations
from dlprof_jupyter.optimization.request import checked_request
from dlprof_jupyter.optimization.saving import ToSave, identity_for_saving, save
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.trials.copying import names_used_by
from dlprof_jupyter.views.blocks import Block, ViewOptions
from dlprof_jupyter.views.optimization import optimization, summary


def optimize(
    step: Callable[[], Any],
    model: nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    budget: float = 300,
    allow: Iterable[str] = (),
    only: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    quality: Callable[..., float] | None = None,
    max_loss: float | None = None,
) -> "Optimization":
    """Find the remedies that make a function faster without changing its results.

    `step` may run one step or a whole job, whose models and optimizers are then found. Everything
    runs on copies in worker processes; nothing changes before `.apply()`. `allow` names remedies
    that change more than speed, such as "bf16" and "int8". Those that cost precision are kept if
    the score that `quality` returns falls by no more than `max_loss`.
    """
    request = checked_request(budget, allow, only, skip, quality, max_loss)
    if isinstance(step, nn.Module) and model is None:
        raise ArgumentError("Pass a function that uses the model, such as lambda: model(batch).")
    if model is None and optimizer is not None:
        raise ArgumentError("Pass the model with the optimizer, or neither.")
    given = None if model is None else Subject(step, model, optimizer)
    announce(f"Trying remedies on copies, in worker processes, for up to {budget:g} s.")
    with brief_interrupts(), _Progress(budget) as progress:
        searched = search(step, given and given.unwrapped(), request, progress.show)
    return Optimization(searched.searches, _report(searched, given), progress.report)


class _Progress(ExitStack):
    """Shows the search as it goes, under the cell and in the panel."""

    def __init__(self, budget: float) -> None:
        super().__init__()
        self._clock, self._bar = (
            Deadline(budget),
            self.enter_context(progress_bar("Optimizing", budget)),
        )
        self._trials: list[Trial] = []
        self.report: OptimizationReport | None = None
        self.push(self._ended)

    def show(self, doing: str, trials: Sequence[Trial]) -> None:
        self._bar.set_postfix_str(doing, refresh=False)
        self._bar.update(min(self._clock.used, self._clock.seconds) - self._bar.n)
        self._trials += [one for one in trials if not any(one is seen for seen in self._trials)]
        self._publish(f"Trying {doing}…")

    def _ended(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and self.report is not None:
            self._publish(f"The search stopped, and nothing was changed. {error}".strip())

    def _publish(self, words: str) -> None:
        so_far = ModelReport("", frozenset(), SearchResult({}, {}, None, list(self._trials), ""))
        earlier, self.report = self.report, OptimizationReport([so_far], "", unfinished=words)
        optimizations.publish(self.report, earlier)


class Optimization(Result):
    """What `optimize` found.

    `remedies` are those that `apply` applies. `speedup` is the original's time over the winner's,
    or 1 if nothing was kept, and `interval` is its 95% interval. `difference` is the largest that
    was seen in any output. `batch_size` is the best for a job of inference, and otherwise None.
    """

    def __init__(
        self,
        searches: list[tuple[Subject, SearchResult]],
        report: OptimizationReport,
        in_place_of: OptimizationReport | None = None,
    ) -> None:
        proof = report.proof
        self._searches, self._report = searches, report
        self._changes: Changes | None = None
        self.remedies, self.code, self.difference = report.remedies, report.code, report.difference
        self.speedup = proof.ratio if proof else 1.0
        self.interval = (proof.low, proof.high) if proof else (1.0, 1.0)
        self.tolerance = "; ".join(dict.fromkeys(found.tolerance for _, found in searches))
        self.notes = [note for _, found in searches for note in notes_of(found)]
        self.batch_size = report.batch_sizes.best if report.batch_sizes else None
        self._to_save = [
            ToSave(model.name, identity_for_saving(subject.model, found.trains), found)
            for model, (subject, found) in zip(report.models, searches, strict=True)
        ]
        _alive.add(self)
        optimizations.publish(report, in_place_of)

    @property
    def is_on_show(self) -> bool:
        return self._report is optimizations.latest

    @property
    def is_applied(self) -> bool:
        return self._changes is not None

    @property
    def trials(self) -> pd.DataFrame:
        """Each row is timed against the remedies in `against`, or the original if that is empty."""
        columns = (
            "remedies against outcome speedup low high before_ms after_ms detail model measure loss"
        )
        models = self._report.models
        rows = (_row(trial, model.name) for model in models for trial in model.found.trials)
        return pd.DataFrame(rows, columns=columns.split())

    def apply(self) -> None:
        """Puts the remedies to work on your own objects. A second call does nothing."""
        if self._changes is None:
            with Changes() as changes:
                # The first holds what cannot be taken back if another fails.
                for subject, found in reversed(self._searches):
                    changes.enter_context(applied(subject, found.plan, found.artifacts))
                self._changes = changes.pop_all()
            self._tell_panel()

    def undo(self) -> None:
        """Takes the remedies out again. What has been learnt since `apply` stays."""
        changes, self._changes = self._changes, None
        if changes is not None:
            changes.close()
            self._tell_panel()
            for message in lasting_effects(self.remedies):
                warnings.warn(message, DlprofWarning, stacklevel=2)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Keeps the plan and its exports, for `dl.apply_remedies(model=..., saved=folder)`."""
        return save(folder, self._to_save, REMEDIES)

    def _tell_panel(self) -> None:
        earlier, self._report = self._report, self._report._replace(is_applied=self.is_applied)
        optimizations.publish(self._report, earlier)

    def _summary(self) -> Iterable[Block]:
        return summary(self._report)

    def _view(self, options: ViewOptions, /) -> Iterable[Block]:
        return optimization(self._report, options)


_alive = weakref.WeakSet[Optimization]()


def on_show() -> Optimization:
    """The one whose report the panel shows."""
    for result in _alive:
        if result.is_on_show:
            return result
    raise ArgumentError("That result was not kept in a variable. Use its code, or optimize again.")


def _report(searched: Searched, given: Subject | None) -> OptimizationReport:
    plans = [(subject, found.plan) for subject, found in searched.searches]
    if given and not searched.is_job:
        # The user knows the framework's wrapper, and not the optimizer inside it.
        plans = [(given, plans[0][1])]
    names = _names([subject for subject, _ in plans], given)
    models = [
        # The panel keeps many reports, and an artifact can be as large as the model.
        ModelReport(names[id(one.model)], identity_of(one.model), found._replace(artifacts={}))
        for one, found in searched.searches
    ]
    code = code_for(plans, names)
    return OptimizationReport(models, code, searched.is_job, searched.proof, searched.batch_sizes)


def _names(subjects: list[Subject], given: Subject | None) -> dict[int, str]:
    """The cell's names for things; failing those the function's own, or their roles."""
    names = {id(one.model): f"model_{n}" if n else "model" for n, one in enumerate(subjects)}
    names |= {id(value): role for role, value in given._asdict().items()} if given else {}
    names |= {id(value): name for name, value in names_used_by(subjects[0].step).items()}
    expressions = Expressions()
    for value in (value for subject in subjects for value in subject):
        with suppress(TypeError):
            expressions.watch(id(value), value)
    return names | {int(key): found[0] for key, found in expressions.found().items()}  # type: ignore[call-overload]


def _row(trial: Trial, model: str) -> tuple[object, ...]:
    t = trial.timing
    figures = (t.ratio, t.low, t.high, t.baseline_ms, t.candidate_ms) if t else (math.nan,) * 5
    return (
        "+".join(trial.remedies),
        "+".join(trial.against),
        str(trial.outcome),
        *figures,
        trial.detail,
        model,
        *(trial.loss[:2] if trial.loss else (None, math.nan)),
    )
