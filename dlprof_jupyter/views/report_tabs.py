"""The views of results that belong to no profile. One entry here adds a tab."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.base.report_store import Reports
from dlprof_jupyter.distributed.results import scalings
from dlprof_jupyter.jobs.race_report import races
from dlprof_jupyter.optimization.report import optimizations
from dlprof_jupyter.scheduler.report import schedules
from dlprof_jupyter.simulation.results import simulations
from dlprof_jupyter.threads.report import tunings
from dlprof_jupyter.views import optimization, race, scale, schedule, simulation, tuning
from dlprof_jupyter.views.blocks import Block, ViewOptions

T = TypeVar("T")


def _tab(
    reports: Reports[T], view: Callable[[T, ViewOptions], Iterable[Block]]
) -> dict[str, Callable[[ViewOptions], list[Block]]]:
    def blocks(options: ViewOptions) -> list[Block]:
        if reports.latest is None:
            raise ArgumentError(f"There is no {reports.kind} report.")
        return list(view(reports.latest, options))

    return {reports.kind: blocks}


TABS = {
    **_tab(tunings, tuning.tuning),
    **_tab(schedules, schedule.schedule),
    **_tab(optimizations, optimization.optimization),
    **_tab(races, race.race),
    **_tab(scalings, scale.scale),
    **_tab(simulations, simulation.simulation),
}


def build_report(kind: str, options: ViewOptions) -> list[Block]:
    """The view of the newest report of that kind."""
    if kind not in TABS:
        raise ArgumentError(f"There is no {kind} report.")
    return TABS[kind](options)
