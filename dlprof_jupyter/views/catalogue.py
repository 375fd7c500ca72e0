"""The views of a profile. One entry here adds a tab."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import msgspec

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.profiles.profile import ProfileData, slowest_rank_of, tables_of
from dlprof_jupyter.projection.results import ProfileWithProjection
from dlprof_jupyter.views import (
    code,
    drilldowns,
    findings,
    generation,
    memory,
    modules,
    overview,
    projection,
    timeline,
)
from dlprof_jupyter.views.blocks import Block, Chart, Text, ViewOptions
from dlprof_jupyter.views.headlines import caveats


class View(NamedTuple):
    title: str
    builder: Callable[[ProfileWithProjection, ViewOptions], Iterable[Block]]
    needs: tuple[str, ...] = ()
    """Tables, one of which must have rows."""
    all_ranks: bool = False
    """Whether the builder gets the whole profile, rather than its slowest rank."""


def _ranks(profile: ProfileData, options: ViewOptions) -> Iterable[Block]:
    # Imported here, so that a profile of one rank does not wait for SciPy.
    from dlprof_jupyter.views.ranks import ranks

    return ranks(profile, options)


VIEWS = {
    "overview": View("Overview", overview.overview),
    "findings": View("Findings", findings.findings, all_ranks=True),
    "generation": View("Generation", generation.generation),
    "code": View("Code", code.code, ("lines",)),
    "operators": View("Operators", drilldowns.operators, ("ops",)),
    "primitives": View("Primitives", drilldowns.primitives, ("primitives",)),
    "kernels": View("Kernels", drilldowns.kernels, ("kernels",)),
    "modules": View("Modules", modules.modules, ("modules",)),
    "timeline": View("Timeline", timeline.timeline, ("events",)),
    "memory": View("Memory", memory.memory, ("memory",)),
    "ranks": View("Ranks", _ranks, all_ranks=True),
    "projection": View("Projection", projection.projection, ("ops", "primitives"), True),
}


def views_of(profile: ProfileData) -> list[tuple[str, str]]:
    """The id and title of each view that has something to show."""
    shown = slowest_rank_of(profile)
    return [
        (name, view.title)
        for name, view in VIEWS.items()
        if not view.needs or any(len(getattr(shown, table)) for table in view.needs)
        if name != "generation" or profile.stats.generation
        if name != "ranks" or _has_several_ranks(profile)
    ]


def build(profile: ProfileWithProjection, name: str, options: ViewOptions) -> list[Block]:
    if name not in dict(views_of(profile)):
        raise ArgumentError(f"This profile has no {name} view.")
    view = VIEWS[name]
    blocks = list(view.builder(profile if view.all_ranks else slowest_rank_of(profile), options))
    if name == "overview":
        blocks[1:1] = [Text(caveat, "warning") for caveat in caveats(profile)]
    return blocks


def _has_several_ranks(profile: ProfileData) -> bool:
    tables = tables_of(profile).values()
    return any(table["rank"].nunique() > 1 for table in tables if "rank" in table)


def encoded(blocks: Iterable[Block]) -> Any:
    """As plain JSON values, numpy's numbers included."""
    ready = [
        msgspec.structs.replace(block, plot=block.plot.as_item())
        if isinstance(block, Chart)
        else block
        for block in blocks
    ]
    return msgspec.to_builtins(ready, enc_hook=lambda number: number.item())


@cache
def bokeh_script() -> str:
    """The BokehJS that belongs to the installed Bokeh."""
    from bokeh.settings import settings

    return (settings.bokehjs_path() / "js" / "bokeh.min.js").read_text(encoding="utf-8")
