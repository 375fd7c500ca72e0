"""A search for remedies, and the models that it was about."""

from typing import NamedTuple

from dlprof_jupyter.base.report_store import Reports
from dlprof_jupyter.optimization.outcomes import BatchSizes, JobProof, SearchResult
from dlprof_jupyter.profiles.profile import ModelIdentity
from dlprof_jupyter.trials.timing import Speedup


class ModelReport(NamedTuple):
    name: str
    identity: ModelIdentity
    found: SearchResult


class OptimizationReport(NamedTuple):
    models: list[ModelReport]
    code: str
    is_job: bool = False
    """Otherwise the figures are for one step."""
    job: JobProof | None = None
    batch_sizes: BatchSizes | None = None
    is_applied: bool = False
    unfinished: str | None = None
    """What the search is doing, or why it stopped."""

    @property
    def remedies(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for model in self.models for name in model.found.plan))

    @property
    def proof(self) -> Speedup | None:
        if self.job:
            return self.job.speedup
        return self.models[0].found.proof if self.remedies else None

    @property
    def difference(self) -> float:
        gaps = [model.found.gap for model in self.models] + ([self.job.gap] if self.job else [])
        return max(gap.absolute for gap in gaps)


optimizations = Reports[OptimizationReport]("optimization", keep=20)
