"""The views of a profile. One entry here adds a tab to the panel and to the HTML report."""

from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import msgspec

from dlprof_jupyter.errors import ArgumentError
from dlprof_jupyter.profiles.profile import Profile, slowest_rank_of
from dlprof_jupyter.views.blocks import Block, Chart, Text, ViewOptions
from dlprof_jupyter.views.headlines import caveats


class View(NamedTuple):
    title: str
    builder: str
    """`module.function` in this package; named, so that listing the tabs imports no Bokeh."""
    needs: str | None = None
    """The table that must have rows."""


VIEWS = {
    "overview": View("Overview", "overview.overview"),
    "operators": View("Operators", "drilldowns.operators", "ops"),
    "primitives": View("Primitives", "drilldowns.primitives", "primitives"),
    "kernels": View("Kernels", "drilldowns.kernels", "kernels"),
    "modules": View("Modules", "modules.modules", "modules"),
    "timeline": View("Timeline", "timeline.timeline", "events"),
    "memory": View("Memory", "memory.memory", "memory"),
}


def views_of(profile: Profile) -> list[tuple[str, str]]:
    """The id and title of each view that has something to show."""
    shown = slowest_rank_of(profile)
    return [
        (name, view.title)
        for name, view in VIEWS.items()
        if view.needs is None or len(getattr(shown, view.needs))
    ]


def build(profile: Profile, name: str, options: ViewOptions) -> list[Block]:
    if name not in dict(views_of(profile)):
        raise ArgumentError(f"This profile has no {name} view.")
    module, _, function = VIEWS[name].builder.partition(".")
    builder: Callable[[Profile, ViewOptions], Iterable[Block]]
    builder = getattr(import_module(f"{__package__}.{module}"), function)
    blocks = list(builder(slowest_rank_of(profile), options))
    if name == "overview":
        blocks[1:1] = [Text(caveat, "warning") for caveat in caveats(profile)]
    return blocks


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
