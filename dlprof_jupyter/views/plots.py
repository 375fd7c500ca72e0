"""`Profile.plot`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.profiles.profile import ProfileData, slowest_rank_of
from dlprof_jupyter.views import costliest, memory, modules, overview, timeline
from dlprof_jupyter.views.blocks import Chart, ViewOptions

if TYPE_CHECKING:
    from bokeh.plotting import figure

# Each kind's chart, and the table that it draws.
_KINDS: dict[str, tuple[Callable[[ProfileData, ViewOptions], Chart], str]] = {
    "phases": (costliest.phases_chart, "phases"),
    "steps": (overview.steps_chart, "steps"),
    "ops": (costliest.operators_chart, "ops"),
    "primitives": (costliest.primitives_chart, "primitives"),
    "kernels": (costliest.kernels_chart, "kernels"),
    "modules": (modules.modules_chart, "modules"),
    "timeline": (timeline.timeline_chart, "events"),
    "memory": (memory.memory_chart, "memory"),
}


def plot(profile: ProfileData, kind: str) -> "figure":
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ArgumentError(f"There is no {kind!r} plot. Choose from {', '.join(_KINDS)}.")
    shown = slowest_rank_of(profile)
    available = [name for name, (_, table) in _KINDS.items() if len(getattr(shown, table))]
    if kind not in available:
        raise ArgumentError(
            f"This profile has nothing for a {kind} plot. It can draw: {', '.join(available)}."
        )
    chart = _KINDS[kind][0](shown, ViewOptions())
    drawn: figure = chart.plot.as_figure()
    drawn.title = chart.title
    drawn.update(background_fill_color="white", border_fill_color="white", min_border=8)
    drawn.height = (drawn.height or 0) + 40
    return drawn
