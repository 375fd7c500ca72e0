"""The Modules view: an icicle of the model, and its tree as a table."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dlprof_jupyter.analysis.plausibility import share_of
from dlprof_jupyter.base.units import duration, percent
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.views import headlines
from dlprof_jupyter.views.blocks import Block, Chart, Columns, Row, ViewOptions, row_of, table_of
from dlprof_jupyter.views.call_counts import calls_in, shown
from dlprof_jupyter.views.charts import Box, box_chart
from dlprof_jupyter.views.theme import colour_of

_MOST_MODULES, _DEEPEST = 3000, 40
_TIMES: Columns = {"Time": duration, "Share": percent, "Forward": duration, "Backward": duration}
_COLUMNS: Columns = {"Module": None, **_TIMES, "Calls": shown, "Type": None}


def modules(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    children = _children(profile)

    def rows(parent: str | None, depth: int) -> Iterator[Row]:
        for one in children[parent] if depth <= _DEEPEST else ():
            times = one.ms, share_of(one.ms, profile.wall_ms), one.forward_ms, one.backward_ms
            values = _own_name(one), *times, calls_in([one]), one.type
            yield row_of(_COLUMNS, values, rows(one.path, depth + 1))

    caption = f"Times include submodules; {headlines.basis(profile)}."
    if len(profile.modules) > _MOST_MODULES:
        caption += f" The {_MOST_MODULES:,} costliest are shown."
    yield modules_chart(profile, options)
    yield table_of("Module tree", caption, _COLUMNS, rows(None, 0))


def modules_chart(profile: ProfileData, options: ViewOptions) -> Chart:
    children, boxes = _children(profile), []

    def place(parent: str | None, phase: str, left: float, depth: int) -> float:
        for module in children[parent]:
            ms = getattr(module, f"{phase}_ms")
            if ms > 0 and depth <= _DEEPEST:
                share = percent(share_of(ms, profile.wall_ms))
                detail = f"{module.type}, {phase}: {duration(ms)} ({share})"
                name, colour = _own_name(module), colour_of(phase)
                boxes.append(Box(left, left + ms, depth, name, colour, module.path, detail))
                place(module.path, phase, left, depth + 1)
                left += ms
        return left

    end = place(None, "backward", place(None, "forward", 0, 0), 0)
    return Chart(
        "Modules",
        f"Click a box to zoom in, and again to zoom out; {headlines.basis(profile)}.",
        box_chart(boxes, end, options.dark),
        [(phase, colour_of(phase)) for phase in ("forward", "backward")],
        full_width=True,
    )


def _children(profile: ProfileData) -> dict[str | None, list[Any]]:
    table = profile.modules.drop_duplicates("path")
    table = table.assign(ms=table["forward_ms"] + table["backward_ms"])
    children: dict[str | None, list[Any]] = defaultdict(list)
    for module in table.nlargest(_MOST_MODULES, "ms").sort_index().itertuples():
        children[module.parent if isinstance(module.parent, str) else None].append(module)
    return children


def _own_name(module: Any) -> str:
    return module_label(str(module.path).removeprefix(f"{module.parent}."), module.type)


def module_label(name: str, type: str) -> str:
    """A position in a Sequential says too little alone."""
    return f"{name} {type}" if name.isdigit() else name
