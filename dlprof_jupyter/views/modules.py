"""The Modules view: an icicle of the model, and its tree as a table."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from dlprof_jupyter.analysis.module_groups import ModuleGroup, costliest_groups, models_of
from dlprof_jupyter.analysis.plausibility import share_of
from dlprof_jupyter.base.units import duration, percent
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.views import headlines
from dlprof_jupyter.views.blocks import (
    Block,
    Chart,
    Columns,
    Row,
    Table,
    ViewOptions,
    row_of,
    table_of,
)
from dlprof_jupyter.views.call_counts import calls_in, shown
from dlprof_jupyter.views.charts import Box, box_chart
from dlprof_jupyter.views.generation import stages_by_layer
from dlprof_jupyter.views.theme import colour_of

_MOST_MODULES, _DEEPEST = 3000, 40
_MOST_GROUPS, _MOST_MEMBERS, _NAME_WIDTH, _LEAST_MODEL_SHARE = 50, 200, 66, 0.01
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
    yield from stages_by_layer(profile)
    yield table_of("Module tree", caption, _COLUMNS, rows(None, 0))
    groups = costliest_groups(profile.modules, _MOST_GROUPS)
    if any(len(group.members) > 1 for group in groups):
        columns: Columns = {"Modules": None, **_TIMES}
        caption = "Own time, without submodules. Repeated layers are one row that opens."
        body = (_group_row(group, columns, profile.wall_ms) for group in groups)
        yield table_of("Costliest layers", caption, columns, body)


def brief_groups(profile: ProfileData, most: int) -> Table:
    columns: Columns = {"Module (own time)": None, "Forward": duration, "Backward": duration}

    def row(name: str, forward: float, backward: float, children: Iterable[Row] = ()) -> Row:
        return row_of(columns, (name, forward, backward), children)

    groups = costliest_groups(profile.modules, most)
    patterns = _told_apart([group.pattern for group in groups])
    rows = [
        row(
            f"{pattern} ({headlines.shortened(_kind(group), 40)})",
            group.members["self_forward_ms"].sum(),
            group.members["self_backward_ms"].sum(),
            (
                row(_indices(one.path, group), one.self_forward_ms, one.self_backward_ms)
                for one in _members(group)
            ),
        )
        for pattern, group in zip(patterns, groups, strict=True)
    ]
    table = table_of("", "", columns, rows)
    table.folded = True
    return table


def models_table(profile: ProfileData, most: int) -> Table:
    """Empty unless several models take a part of the time."""
    models, wall = models_of(profile.modules), profile.wall_ms
    shown_models: list[Any] = list(
        models[models["ms"] >= _LEAST_MODEL_SHARE * wall].head(most).itertuples()
    )
    names = _told_apart([str(one.path) for one in shown_models])
    rows = [
        (name, one.ms, share_of(one.ms, wall))
        for name, one in zip(names, shown_models, strict=True)
    ]
    columns: Columns = {"Model": None, "Time": duration, "Share": percent}
    return table_of("", "", columns, rows if len(rows) > 1 else [])


def _told_apart(paths: list[str]) -> list[str]:
    """Paths that differ only in the part that would be cut stay whole."""
    short = [headlines.cut_in_the_middle(path, _NAME_WIDTH) for path in paths]
    return [cut if short.count(cut) == 1 else path for cut, path in zip(short, paths, strict=True)]


def _kind(group: ModuleGroup) -> str:
    return f"{len(group.members):,} × {group.type}" if len(group.members) > 1 else group.type


def _members(group: ModuleGroup) -> list[Any]:
    return list(group.members.head(_MOST_MEMBERS).itertuples()) if len(group.members) > 1 else []


def _indices(path: str, group: ModuleGroup) -> str:
    """The path from the name before its first index, as in `layers.3.mlp`."""
    return headlines.shortened(path[group.pattern.partition(".*")[0].rfind(".") + 1 :], 160)


def _group_row(group: ModuleGroup, columns: Columns, wall: float) -> Row:
    def row(name: str, forward: float, backward: float, children: Iterable[Row] = ()) -> Row:
        ms = forward + backward
        return row_of(columns, (name, ms, share_of(ms, wall), forward, backward), children)

    members = (
        row(_indices(one.path, group), one.self_forward_ms, one.self_backward_ms)
        for one in _members(group)
    )
    times = group.members["self_forward_ms"].sum(), group.members["self_backward_ms"].sum()
    return row(f"{group.pattern} ({_kind(group)})", *times, members)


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
