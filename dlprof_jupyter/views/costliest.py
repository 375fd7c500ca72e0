"""Charts of the costliest phases, operators, primitives and kernels."""

import pandas as pd

from dlprof_jupyter.analysis.events import NODE_PREFIX
from dlprof_jupyter.analysis.plausibility import share_of
from dlprof_jupyter.base.units import duration, percent
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.profiles.tables import PHASES
from dlprof_jupyter.views import headlines
from dlprof_jupyter.views.blocks import Chart, ViewOptions
from dlprof_jupyter.views.charts import Bar, bar_chart
from dlprof_jupyter.views.theme import colour_of, legend_of

_BARS = 12


def phases_chart(profile: ProfileData, options: ViewOptions) -> Chart:
    wall = profile.wall_ms
    bars = [
        Bar(phase, f"{duration(ms)} · {percent(ms, wall)}", [(ms, colour_of(phase), duration(ms))])
        for phase, ms in profile.phases.itertuples(index=False)
    ]
    return Chart("Phases", "Measured. They add up to the wall time.", bar_chart(bars, options.dark))


def operators_chart(profile: ProfileData, options: ViewOptions, most: int = _BARS) -> Chart:
    operators = headlines.operators_of(profile)
    rows = operators.assign(name=operators["name"].map(plain_name), ms=operators["self_ms"])
    return _ranking("Top operators", "Self time", rows, profile, options, most)


def primitives_chart(profile: ProfileData, options: ViewOptions, most: int = _BARS) -> Chart:
    calls = profile.primitives
    # A log knows no phases; there, the direction gives the colour.
    phase = calls["phase"].fillna(calls["direction"].str.replace("_.*", "", regex=True))
    rows = calls.assign(name=headlines.primitive_names(calls), ms=calls["total_ms"], phase=phase)
    return _ranking("Top primitives", "By kind and direction", rows, profile, options, most)


def kernels_chart(profile: ProfileData, options: ViewOptions, most: int = _BARS) -> Chart:
    rows = profile.kernels.assign(ms=profile.kernels["total_ms"])
    return _ranking("Top GPU kernels", "Time on the device", rows, profile, options, most)


def plain_name(name: str) -> str:
    """Without the prefixes that nearly every operator has."""
    node = name.removeprefix(NODE_PREFIX)
    return name.removeprefix("aten::") if node == name else f"autograd {node}"


def _ranking(
    title: str,
    measure: str,
    rows: pd.DataFrame,
    profile: ProfileData,
    options: ViewOptions,
    most: int,
) -> Chart:
    rows = rows.assign(phase=rows["phase"].where(rows["phase"].isin(PHASES), "other"))
    top = rows.groupby("name")["ms"].sum().nlargest(most)
    parts = rows[rows["name"].isin(top.index)].groupby(["name", "phase"])["ms"].sum().to_dict()
    whole = headlines.whole_ms(profile)
    bars = [
        Bar(
            str(name),
            f"{duration(ms)} · {percent(share_of(ms, whole))}",
            [
                (part, colour_of(phase), f"{phase}: {duration(part)}")
                for phase in PHASES
                if (part := parts.get((name, phase)))
            ],
        )
        for name, ms in top.items()
    ]
    of_what = "logged time" if profile.source == "log" else "wall time"
    caption = f"{measure}, and share of {of_what}; {headlines.basis(profile)}."
    shown = legend_of(rows["phase"][rows["name"].isin(top.index)].unique())
    return Chart(title, caption, bar_chart(bars, options.dark), shown)
