"""`dl.race`."""

import math
from collections.abc import Iterable
from typing import Any, Self

import pandas as pd

from dlprof_jupyter.api.result import Result, returning
from dlprof_jupyter.jobs import race as racing
from dlprof_jupyter.jobs.race_report import Entrant, RaceReport
from dlprof_jupyter.views import race as view
from dlprof_jupyter.views.blocks import Block, ViewOptions


class Race(Result):
    """`best` names the fastest function that clearly beats the first, or else the first."""

    def __init__(self, report: RaceReport) -> None:
        columns = "name ms speedup low high difference quality detail"
        self._report, self.best = report, report.best.name
        self.table = pd.DataFrame(map(_row, report.entrants), columns=columns.split())

    @classmethod
    def _from(cls, data: Any) -> Self:
        return cls(data)

    def _summary(self) -> Iterable[Block]:
        return view.summary(self._report)

    def _view(self, options: ViewOptions, /) -> Iterable[Block]:
        return view.race(self._report, options)


def _row(one: Entrant) -> tuple[object, ...]:
    t = one.timing
    figures = (t.candidate_ms, t.ratio, t.low, t.high) if t else (math.nan,) * 4
    quality = math.nan if one.quality is None else one.quality
    return one.name, *figures, one.difference, quality, one.detail


race = returning(Race, racing.race)
