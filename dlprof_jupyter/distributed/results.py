"""What `scale` gives."""

import math
import os
import sys
from dataclasses import dataclass
from typing import Any

import pandas as pd

from dlprof_jupyter.base.checks import whole
from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.base.report_store import Reports
from dlprof_jupyter.distributed.layouts import Layout, torchrun_line
from dlprof_jupyter.distributed.scaling_model import SMALL_TABLE, ScalingModel, fit_scaling
from dlprof_jupyter.distributed.training_time import TrainingTimeData, training_time
from dlprof_jupyter.profiles.profile import ProfileData


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ScalingData:
    """Ranks against threads. `ranks` and `threads` are those of the highest throughput."""

    ranks: int
    threads: int
    table: pd.DataFrame
    batch: int | None
    profile: ProfileData | None
    """A few steps on every rank of the best layout that has several."""
    notes: list[str]
    _cpus: list[list[int]]
    _update_share: float

    def command(self, script: str | os.PathLike[str] = "train.py", *arguments: str) -> str:
        """The shell line that starts a DDP script in the best layout."""
        words = [os.fspath(script), *map(str, arguments)]
        return torchrun_line(self._cpus, words, pinned=sys.platform == "linux")

    def project(self, ranks: int, threads: int | None = None) -> float:
        """The projected milliseconds of a step in a layout that need not fit this machine."""
        threads = self.threads if threads is None else whole("threads", threads)
        return self._model(whole("ranks", ranks), threads).step_ms(ranks, threads)

    def _model(self, ranks: int, threads: int) -> ScalingModel:
        rows = self.table[["ranks", "threads", "step_ms"]].itertuples(index=False)
        times = {Layout(int(r), int(t)): ms for r, t, ms in rows if not math.isnan(ms)}
        if len(counts := {layout.ranks for layout in times}) == 1 and ranks not in counts:
            raise ArgumentError(
                f"Every layout that ran had ranks={counts.pop()}, so the cost of other counts is "
                "unknown. Measure at least two."
            )
        if {layout.threads for layout in times} == {self.threads} != {threads}:
            raise ArgumentError(f"Only {self.threads} threads ran, so other counts are unknown.")
        # A small table says little about threads, so its own row is the better guide.
        row = {layout: ms for layout, ms in times.items() if layout.threads == threads}
        is_enough = len(row) > 1 or Layout(ranks, threads) in row
        return fit_scaling(row if is_enough and len(times) <= SMALL_TABLE else times)

    def _time_to_train(self, points: Any, samples: int | None, most_ranks: int) -> TrainingTimeData:
        batch, threads = self.batch, self.threads
        if batch is None:
            raise ArgumentError("The batch size is unknown. Pass batch= to dl.scale.")

        def step_ms(ranks: int, local: int) -> float:
            model = self._model(ranks, threads)
            share = self._update_share + (1 - self._update_share) * local / batch
            return model.compute_ms(ranks, threads) * share + model.exchange_ms(ranks)

        ran = int(self.table["ranks"][self.table["step_ms"].notna()].max())
        return training_time(step_ms, batch, Layout(ran, threads), points, samples, most_ranks)


scalings = Reports[ScalingData]("scale")
