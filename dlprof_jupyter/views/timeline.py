"""The Timeline view: one step, with library calls under their operators."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from dlprof_jupyter.analysis.generation import STAGES
from dlprof_jupyter.analysis.step_times import main_steps
from dlprof_jupyter.base.units import duration
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.views.blocks import Block, Chart, Dropdown, ViewOptions
from dlprof_jupyter.views.charts import Box, box_chart
from dlprof_jupyter.views.costliest import plain_name
from dlprof_jupyter.views.headlines import shortened
from dlprof_jupyter.views.modules import module_label
from dlprof_jupyter.views.theme import HIGHLIGHT, colour_of, legend_of

_MOST_BOXES, _MOST_CHOICES, _MOST_LANES, _DEEPEST = 4000, 200, 8, 24
_LIBRARY_KINDS = ("onednn", "mkl")


def timeline(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    steps = _drawable_steps(profile)
    if len(steps) > 1:
        chosen = _chosen(steps, options)
        offered = steps.iloc[:: len(steps) // _MOST_CHOICES + 1].index.union([chosen])
        labels = [(int(index), _step_label(steps.loc[index])) for index in offered]
        yield Dropdown("Step", labels, chosen)
    yield timeline_chart(profile, options)


def timeline_chart(profile: ProfileData, options: ViewOptions) -> Chart:
    events, steps = profile.events, _drawable_steps(profile)
    ends = events["start_ms"] + events["total_ms"]
    if len(steps):
        step: Any = steps.loc[_chosen(steps, options)]
        start, end, title = step.start_ms, step.start_ms + step.total_ms, f"Step {step.step}"
    else:
        start, title = events["start_ms"].min(), "Timeline"
        end = ends.iloc[: 5 * _MOST_BOXES].max()
    within = events[(events["start_ms"] < end) & (ends > start)]
    busiest = within.groupby("thread", observed=True)["total_ms"].sum().nlargest(_MOST_LANES).index
    shown = within[within["thread"].isin(busiest) & (within["depth"] <= _DEEPEST)]
    shown = shown.nlargest(_MOST_BOXES, "total_ms").sort_index()

    caption = "As recorded; gaps are Python or waiting. Click a box or drag to zoom."
    if len(shown) < len(within):
        caption += f" The {len(shown):,} longest of {len(within):,} events are drawn."
    if (shown["kind"] == "mkl").any():
        caption += " MKL logs no start times, so its calls are drawn as late as they fit."
    legend = legend_of(shown["phase"].unique())
    if shown["kind"].isin(_LIBRARY_KINDS).any():
        legend.append(("oneDNN or MKL", HIGHLIGHT))
    plot = box_chart(list(_boxes(shown, start)), end - start, options.dark)
    return Chart(title, caption, plot, legend, full_width=True)


def _drawable_steps(profile: ProfileData) -> pd.DataFrame:
    steps = profile.steps[profile.steps["recorded"]]
    starts = np.sort(profile.events["start_ms"].to_numpy())
    first, last = (np.searchsorted(starts, steps["start_ms"] + x) for x in (0, steps["total_ms"]))
    return steps[last > first]


def _chosen(steps: pd.DataFrame, options: ViewOptions) -> int:
    """The step that was asked for, or else the most typical one."""
    if options.choice in steps.index:
        return int(options.choice or 0)
    main = main_steps(steps)
    times = (main if main["warmup"].all() else main[~main["warmup"]])["total_ms"]
    return int((times - times.median()).abs().idxmin())


def _step_label(step: Any) -> str:
    stage = f", {STAGES[step.kind].lower()}" if step.kind in STAGES else ""
    return f"{step.step}: {duration(step.total_ms)}{stage}{' (warm-up)' if step.warmup else ''}"


def _boxes(events: pd.DataFrame, origin: float) -> Iterator[Box]:
    lanes = list(events.groupby("thread", observed=True, sort=False))
    top = 0.0
    event: Any
    for thread, lane in lanes:
        if len(lanes) > 1:
            name = str(thread) if str(thread).startswith("GPU") else f"Thread {thread}"
            end = (events["start_ms"] + events["total_ms"]).max() - origin
            yield Box(0, end, top, name, "transparent", name, "")
            top += 1
        for event in lane.itertuples():
            left = event.start_ms - origin
            detail = f", {shortened(event.detail, 160)}" if len(str(event.detail)) > 3 else ""
            name = event.name
            if event.kind == "module":
                name = module_label(name.rpartition(".")[2], event.detail)
            yield Box(
                round(left, 6),
                round(left + event.total_ms, 6),
                top + event.depth,
                plain_name(name),
                HIGHLIGHT if event.kind in _LIBRARY_KINDS else colour_of(event.phase),
                shortened(event.name, 160),
                duration(event.total_ms) + detail,
            )
        top += lane["depth"].max() + 1
