"""`dl.tune`."""

from collections.abc import Iterable
from typing import Any, Self

import pandas as pd
import torch

from dlprof_jupyter.api.result import Result, returning
from dlprof_jupyter.jobs import tuning as jobs
from dlprof_jupyter.threads import settings, tuning
from dlprof_jupyter.threads.report import TuningReport
from dlprof_jupyter.views import tuning as view
from dlprof_jupyter.views.blocks import Block, ViewOptions


class Tuning(Result):
    """The best setting that `tune` could confirm, which may be the one already in force."""

    def __init__(self, report: TuningReport) -> None:
        best = report.winner or report.current
        assert best is not None
        self._report, self._pools = report, best.inter
        self.intra = best.intra
        self.inter = best.inter or torch.get_num_interop_threads()
        self.replicas = best.replicas
        self.speedup = report.speedup.ratio if report.winner and report.speedup else 1.0
        self.trials = pd.DataFrame(report.trials).astype({"inter": "Int64"})

    def apply(self) -> settings.ThreadSettings:
        """Puts the setting in force in this process."""
        # Only the scheduler's pools were searched, so torch's one change is not used up.
        settings.requested.pools = self._pools
        return settings.set_threads(self.intra)

    @classmethod
    def _from(cls, data: Any) -> Self:
        return cls(data)

    def _summary(self) -> Iterable[Block]:
        return view.summary(self._report)

    def _view(self, options: ViewOptions, /) -> Iterable[Block]:
        return view.tuning(self._report, options)


tune = returning(Tuning, tuning.tune)
tune_job = returning(Tuning, jobs.tune_job)
