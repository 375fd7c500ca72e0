"""`dl.Profile`, `dl.load` and `dl.compare`. Only projecting needs torch."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from dlprof_jupyter.analysis import comparison
from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.ranking import findings_of
from dlprof_jupyter.api.observers import observers
from dlprof_jupyter.api.result import Result, returning
from dlprof_jupyter.base.interrupts import brief_interrupts
from dlprof_jupyter.formats import loading
from dlprof_jupyter.projection.results import ProfileWithProjection, ProjectionData
from dlprof_jupyter.views import differences, exporting, plots, summary
from dlprof_jupyter.views import projection as projection_view

if TYPE_CHECKING:
    from bokeh.plotting import figure


class Projection(Result, ProjectionData):
    """The best case: each operator alone, with warm caches and no page faults."""

    _summary, _view = projection_view.summary, projection_view.results


class Profile(Result, ProfileWithProjection):
    """Where the time went. Times are milliseconds; an unknown value is NaN or None."""

    @property
    def findings(self) -> list[Finding]:
        """What to change, with the largest estimated saving first."""
        return findings_of(self)

    def project(self, threads: int | None = None, *, budget: float = 60) -> Projection:
        """Replay each distinct operator alone in a worker process, for at most `budget` seconds.

        With `threads`, also predict the step time at that count.
        """
        from dlprof_jupyter.projection.best_case import project

        with brief_interrupts():
            self.projection = Projection._from(project(self, threads, budget))
        return self.projection

    def plot(self, kind: str = "phases") -> "figure":
        """A Bokeh figure: phases, steps, ops, primitives, kernels, modules, timeline or memory."""
        return plots.plot(self, kind)

    def export(self, path: str | os.PathLike[str], format: str | None = None) -> list[str]:
        """Write `html`, `csv`, `chrome` or `benchdnn` (by default from the suffix of `path`).

        Returns the files written.
        """
        return exporting.export(self, path, format)

    _summary, _views = summary.summary, exporting.views_to_keep


class Comparison(Result, comparison.ComparisonData):
    """How `b` differs from `a`. In `table`, the rows of each level add up to `difference_ms`."""

    _summary, _view = differences.summary, differences.differences


def project_with_curve(profile: Profile, budget: float = 60) -> Projection:
    """For `--project` and the panel, whose slider previews the step time by threads."""
    from dlprof_jupyter.projection import best_case

    with brief_interrupts():
        profile.projection = Projection._from(best_case.project_with_curve(profile, budget))
    return profile.projection


def load(path_or_paths: loading.PathLike | Iterable[loading.PathLike]) -> Profile:
    """Read a saved profile, a verbose log or Kineto traces; a list or a folder holds ranks."""
    __tracebackhide__ = True
    profile = read(path_or_paths)
    for observer in observers:
        observer(profile, False)
    return profile


read = returning(Profile, loading.load)
compare = returning(Comparison, comparison.compare)
