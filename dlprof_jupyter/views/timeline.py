"""The Timeline view: one step or the whole run, with library calls under their operators."""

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
from dlprof_jupyter.views.merging import MERGED, merged
from dlprof_jupyter.views.modules import module_label
from dlprof_jupyter.views.theme import ACCENT, HIGHLIGHT, colour_of, legend_of

_MOST_BOXES, _MOST_CHOICES, _MOST_LANES, _DEEPEST = 4000, 200, 8, 24
_WHOLE_RUN = -1
_LIBRARY_KINDS = ("onednn", "mkl")


def timeline(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    steps = _drawable_steps(profile)
    if len(steps):
        chosen = _chosen(profile, steps, options)
        some = steps.iloc[:: len(steps) // _MOST_CHOICES + 1].index
        offered = some.union([chosen]).difference([_WHOLE_RUN])
        labels = [(int(index), _step_label(steps.loc[index])) for index in offered]
        whole = (_WHOLE_RUN, f"Whole run: {duration(profile.wall_ms)}")
        yield Dropdown("Step", [*labels, whole], chosen)
    yield timeline_chart(profile, options)


def timeline_chart(profile: ProfileData, options: ViewOptions) -> Chart:
    events, steps = profile.events, _drawable_steps(profile)
    ends = events["start_ms"] + events["total_ms"]
    caption = "As recorded; gaps are Python or waiting. Click a box or drag to zoom."
    if (chosen := _chosen(profile, steps, options)) == _WHOLE_RUN:
        start, end, title = 0.0, float(np.nanmax([ends.max(), profile.wall_ms])), "Whole run"
        if profile.stats.sampled:
            caption += " This run was sampled, so most of its operators are not drawn."
    else:
        step: Any = steps.loc[chosen]
        start, end, title = step.start_ms, step.start_ms + step.total_ms, f"Step {step.step}"
    within = events[(events["start_ms"] < end) & (ends > start)]
    threads = within.groupby("thread", observed=True)["total_ms"].sum()
    shown = within[within["thread"].isin(threads.nlargest(_MOST_LANES).index)]
    shown = shown[shown["depth"] <= _DEEPEST]
    if len(threads) > _MOST_LANES:
        caption += f" The {_MOST_LANES} busiest of {len(threads)} threads are drawn."
    if len(shown) > _MOST_BOXES:
        caption += f" {MERGED}"
        shown = merged(shown, ["thread", "depth"], _MOST_BOXES)
    if (shown["kind"] == "mkl").any():
        caption += " MKL logs no start times, so its calls are drawn as late as they fit."
    legend = legend_of(shown["phase"].unique())
    if shown["kind"].isin(_LIBRARY_KINDS).any():
        legend.append(("oneDNN or MKL", HIGHLIGHT))
    above = list(_step_boxes(profile, end)) if chosen == _WHOLE_RUN else []
    boxes = [*above, *_boxes(shown, start, float(bool(above)))]
    plot = box_chart(boxes, end - start, options.dark)
    return Chart(title, caption, plot, legend, full_width=True)


def _drawable_steps(profile: ProfileData) -> pd.DataFrame:
    steps = profile.steps[profile.steps["recorded"]]
    starts = np.sort(profile.events["start_ms"].to_numpy())
    first, last = (np.searchsorted(starts, steps["start_ms"] + x) for x in (0, steps["total_ms"]))
    return steps[last > first]


def _chosen(profile: ProfileData, steps: pd.DataFrame, options: ViewOptions) -> int:
    """What was asked for; or else the most typical step, if steps are most of the run."""
    if options.choice in steps.index or options.choice == _WHOLE_RUN:
        return int(options.choice or 0)
    if steps.empty or profile.steps["total_ms"].sum() < profile.wall_ms / 2:
        return _WHOLE_RUN
    main = main_steps(steps)
    times = (main if main["warmup"].all() else main[~main["warmup"]])["total_ms"]
    return int((times - times.median()).abs().idxmin())


def _step_label(step: Any) -> str:
    stage = f", {STAGES[step.kind].lower()}" if step.kind in STAGES else ""
    return f"{step.step}: {duration(step.total_ms)}{stage}{' (warm-up)' if step.warmup else ''}"


def _step_boxes(profile: ProfileData, end: float) -> Iterator[Box]:
    steps = profile.steps.assign(name="Step " + profile.steps["step"].astype(str), lane=0)
    if steps.empty:
        return
    step: Any
    for step in merged(steps, ["lane"], _MOST_CHOICES).itertuples():
        right, length = step.start_ms + step.total_ms, duration(step.total_ms)
        yield Box(step.start_ms, right, 0, step.name, ACCENT, step.name, length)
    last = (steps["start_ms"] + steps["total_ms"]).max()
    outside = {"Before the steps": (0, steps["start_ms"].min()), "After the steps": (last, end)}
    for name, (left, right) in outside.items():
        if right > left:
            yield Box(left, right, 0, name, colour_of("other"), name, duration(right - left))


def _boxes(events: pd.DataFrame, origin: float, top: float) -> Iterator[Box]:
    lanes = list(events.groupby("thread", observed=True, sort=False))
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
