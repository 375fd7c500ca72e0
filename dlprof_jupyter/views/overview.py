"""The Overview: the verdict, the main figures, and one chart of each kind."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from dlprof_jupyter.analysis.findings.ranking import findings_of
from dlprof_jupyter.base.units import counted, duration
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.views import costliest, headlines
from dlprof_jupyter.views.blocks import (
    Action,
    Block,
    Chart,
    Figure,
    Figures,
    Link,
    Text,
    ViewOptions,
)
from dlprof_jupyter.views.charts import Point, point_chart
from dlprof_jupyter.views.theme import ACCENT, HIGHLIGHT, ink

_BARS, _MOST_POINTS = 5, 600


def overview(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    yield Text(headlines.verdict(profile), "verdict")
    yield from headlines.crowding(profile)
    if len(profile.modules) and not len(profile.kernels):
        yield Action("Make it faster", "optimize")
    if found := findings_of(profile):
        top = [
            Figure(headlines.saving_text(one).capitalize(), one.title)
            for one in found[: headlines.TOP_FINDINGS]
        ]
        yield Figures("What to change", top)
        yield Link(f"Show {counted(len(found), 'finding')}", "findings")
    if len(profile.ops):
        yield costliest.phases_chart(profile, options)
    if len(profile.steps) > 1:
        yield steps_chart(profile, options)
    yield Figures("", list(headlines.key_figures(profile)))
    if len(headlines.operators_of(profile)):
        yield costliest.operators_chart(profile, options, _BARS)
    if len(profile.primitives):
        yield costliest.primitives_chart(profile, options, _BARS)
    if len(profile.kernels):
        yield costliest.kernels_chart(profile, options, _BARS)
    if note := headlines.recording_note(profile):
        yield Text(note)
    if machine := list(headlines.environment_figures(profile)):
        yield Figures("Machine", machine)


def steps_chart(profile: ProfileData, options: ViewOptions) -> Chart:
    steps = profile.steps
    warm = steps["total_ms"][~steps["warmup"]]
    # A slow warm-up step would flatten all the others, so it is pinned to the top edge.
    top = min(steps["total_ms"].max(), 2 * warm.max()) if len(warm) else steps["total_ms"].max()
    divisor, unit = (1000, "s") if top >= 5000 else (1, "ms")
    colours = ink(options.dark)
    prefill = (steps["kind"] == "prefill") & ~steps["warmup"]
    usual = ~steps["warmup"] & ~prefill
    groups = {
        "timed only": (usual & ~steps["recorded"], colours.muted, "circle", 3),
        "recorded": (usual & steps["recorded"], ACCENT, "circle", 6),
        "prefill": (prefill, HIGHLIGHT, "square", 7),
        "warm-up": (steps["warmup"], colours.text, "triangle", 8),
    }
    step: Any
    points = []
    for role, (chosen, colour, marker, size) in groups.items():
        for step in _extremes(steps[chosen]).itertuples():
            height, title = min(step.total_ms, top) / divisor, f"Step {step.step}"
            detail = ", ".join(dict.fromkeys((duration(step.total_ms), step.kind, role)))
            points.append(Point(step.step, height, colour, marker, size, title, detail))
    plot = point_chart(points, ("Step", f"Time ({unit})"), options.dark)
    caption = "Measured."
    if len(points) < len(steps):
        caption += " The fastest and slowest step of each stretch are drawn."
    if steps["total_ms"].max() > top:
        caption += f" Warm-up ({duration(steps['total_ms'].max())}) is off the scale."
    legend = [(role, style[1]) for role, style in groups.items() if style[0].any()]
    return Chart("Step time", caption, plot, legend)


def _extremes(steps: pd.DataFrame) -> pd.DataFrame:
    if len(steps) <= _MOST_POINTS:
        return steps
    times = steps["total_ms"].groupby(np.arange(len(steps)) * (_MOST_POINTS // 2) // len(steps))
    return steps.loc[np.union1d(times.idxmin(), times.idxmax())]
