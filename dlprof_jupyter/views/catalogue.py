"""The views of a profile. One entry here adds a tab."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Literal, NamedTuple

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
    rank_choice,
    timeline,
)
from dlprof_jupyter.views.blocks import Block, Chart, Text, ViewOptions
from dlprof_jupyter.views.headlines import caveats


class View(NamedTuple):
    title: str
    builder: Callable[[ProfileWithProjection, ViewOptions], Iterable[Block]]
    needs: tuple[str, ...] = ()
    """Tables, one of which must have rows."""
    ranks: Literal["slowest", "chosen", "all"] = "slowest"
    """What the builder gets of a profile with several."""


def _ranks(profile: ProfileData, options: ViewOptions) -> Iterable[Block]:
    # Imported here, so that a profile of one rank does not wait for SciPy.
    from dlprof_jupyter.views.ranks import ranks

    return ranks(profile, options)


VIEWS = {
    "overview": View("Overview", overview.overview),
    "findings": View("Findings", findings.findings, ranks="all"),
    "generation": View("Generation", generation.generation),
    "code": View("Code", code.code, ("lines",)),
    "operators": View("Operators", drilldowns.operators, ("ops",), "chosen"),
    "primitives": View("Primitives", drilldowns.primitives, ("primitives",), "chosen"),
    "kernels": View("Kernels", drilldowns.kernels, ("kernels",), "chosen"),
    "modules": View("Modules", modules.modules, ("modules",)),
    "timeline": View("Timeline", timeline.timeline, ("events",)),
    "memory": View("Memory", memory.memory, ("memory",)),
    "ranks": View("Ranks", _ranks, ranks="all"),
    "projection": View("Projection", projection.projection, ("ops", "primitives"), "all"),
}


def views_of(profile: ProfileData) -> list[tuple[str, str]]:
    """The id and title of each view that has something to show."""
    slowest = slowest_rank_of(profile)

    def has_rows(view: View) -> bool:
        shown = profile if view.ranks == "chosen" else slowest
        return any(len(getattr(shown, table)) for table in view.needs)

    return [
        (name, view.title)
        for name, view in VIEWS.items()
        if not view.needs or has_rows(view)
        if name != "generation" or profile.stats.generation
        if name != "ranks" or _has_several_ranks(profile)
    ]


def build(profile: ProfileWithProjection, name: str, options: ViewOptions) -> list[Block]:
    if name not in dict(views_of(profile)):
        raise ArgumentError(f"This profile has no {name} view.")
    view = VIEWS[name]
    if view.ranks == "all" or (rank := profile.stats.slowest_rank) is None:
        blocks = list(view.builder(profile, options))
    elif view.ranks == "chosen":
        blocks = list(rank_choice.of_chosen_rank(view.builder, view.needs[0], profile, options))
    else:
        blocks = [Text(f"Rank {rank}, the slowest.")] if name != "overview" else []
        blocks += view.builder(slowest_rank_of(profile), options)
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
