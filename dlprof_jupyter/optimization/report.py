"""A finished search for remedies, and the model that it was about."""

from typing import NamedTuple

from dlprof_jupyter.base.report_store import Reports
from dlprof_jupyter.optimization.outcomes import SearchResult
from dlprof_jupyter.profiles.profile import ModelIdentity


class OptimizationReport(NamedTuple):
    found: SearchResult
    code: str
    model: ModelIdentity


optimizations = Reports[OptimizationReport]("optimization", keep=20)
