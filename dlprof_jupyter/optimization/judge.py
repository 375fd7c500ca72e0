"""Scores the user's models, as they were before the search, under a set of remedies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.optimization.outcomes import Scores
from dlprof_jupyter.optimization.remedy import Choice, Stage
from dlprof_jupyter.optimization.request import Request
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.trials.copying import Snapshot, snapshot_of
from dlprof_jupyter.trials.pool import Pool
from dlprof_jupyter.trials.quality import lowest_kept, score_of


class Judge:
    """Models are searched one after another, and each is scored with those before it changed."""

    def __init__(self, pool: Pool, snapshot: Snapshot, max_loss: float | None) -> None:
        self._pool, self._snapshot = pool, snapshot
        self._settled: list[Sequence[Choice]] = []
        self._known: dict[str, float | None] = {}
        try:
            self._original = self._score([]) or 0.0
        except TrialError as error:
            raise TrialError(f"quality did not run. {error}") from error
        self._lowest = lowest_kept(self._original, max_loss)

    def scores(self, choices: Sequence[Choice]) -> Scores | None:
        """None if the score's calls went around a remedy, so that it says nothing of that."""
        score = self._score([*self._settled, choices])
        return None if score is None else Scores(self._original, score, self._lowest)

    def go_on_to_next_model(self, kept: Sequence[Choice]) -> None:
        self._settled.append(kept)

    def _score(self, plans: list[Sequence[Choice]]) -> float | None:
        # These change no value, and would only make the worker unfit for other candidates.
        plans = [[one for one in plan if one.remedy.stage is not Stage.PROCESS] for plan in plans]
        key = repr([[(one.remedy.name, one.settings) for one in plan] for plan in plans])
        if key not in self._known:
            hosted = self._pool.host(partial(_Scored, self._snapshot, plans))
            try:
                self._known[key] = hosted.call(_Scored.score)
            finally:
                hosted.release(not any(c.remedy.taints_process for plan in plans for c in plan))
        return self._known[key]


@contextmanager
def judging(request: Request, models: Sequence[nn.Module], pool: Pool) -> Iterator[Judge | None]:
    if request.quality is None:
        yield None
        return
    with snapshot_of(request.quality, *models) as snapshot:
        yield Judge(pool, snapshot, request.max_loss)


class _Scored(ExitStack):
    """In a worker."""

    def __init__(self, snapshot: Snapshot, plans: list[Sequence[Choice]]) -> None:
        super().__init__()
        self._snapshot, self._plans = snapshot, plans

    def score(self) -> float | None:
        quality: Callable[..., Any]
        quality, *models = self._snapshot.restore()
        lossy = []
        for model, choices in zip(models, self._plans, strict=False):
            subject = Subject(quality, model, None)
            lossy = [(one.remedy, subject) for one in choices if one.tolerance.is_lossy]
            for choice in choices:
                if choice.tolerance.is_lossy:
                    choice = choice._replace(artifact=choice.remedy.for_any_call(choice.artifact))
                self.enter_context(choice.apply_to(subject))
        score = score_of(quality, models[0])
        return score if all(remedy.has_acted(subject) for remedy, subject in lossy) else None
