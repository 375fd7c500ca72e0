"""The Race view: the user's own variants, side by side."""

import math
from collections.abc import Iterator

from dlprof_jupyter.base.units import UNKNOWN, duration, is_known
from dlprof_jupyter.jobs.race_report import Entrant, RaceReport
from dlprof_jupyter.views.blocks import Block, Chart, Columns, Text, ViewOptions, table_of
from dlprof_jupyter.views.charts import Bar, bar_chart
from dlprof_jupyter.views.theme import ACCENT, ink


def race(report: RaceReport, options: ViewOptions) -> Iterator[Block]:
    verdict, *rest = summary(report)
    bars = []
    for one in report.entrants:
        if one.timing:
            ms, colour = one.timing.candidate_ms, ink(options.dark).muted
            part = (ms, ACCENT if one is report.best else colour, duration(ms))
            bars.append(Bar(one.name, duration(ms), [part]))
    yield verdict
    yield Chart("Time of one run", "Measured in turns.", bar_chart(bars, options.dark))
    yield from rest


def summary(report: RaceReport) -> Iterator[Block]:
    first, best = report.entrants[0], report.best
    if best is first or best.timing is None:
        yield Text(f"Nothing clearly beats {first.name}.", "verdict")
    else:
        times = f"{duration(best.timing.baseline_ms)} → {duration(best.timing.candidate_ms)}"
        yield Text(f"{best.name} beats {first.name}: {times}, {best.timing}.", "verdict")
    columns: Columns = {
        "Function": None,
        "Time": duration,
        "Speed-up": lambda ratio: f"{ratio:.2f}×" if is_known(ratio) else "",
        "Interval": None,
        "Difference": _difference,
    }
    if first.quality is not None:
        columns = {**columns, "Quality": lambda score: f"{score:.4g}" if is_known(score) else ""}
    caption = "The difference is the largest in any value that was returned."
    yield table_of("Functions", caption, columns, (_row(one, first) for one in report.entrants))
    yield from (
        Text(f"{one.name}: {one.detail}", "warning") for one in report.entrants if one.detail
    )


def _row(one: Entrant, first: Entrant) -> tuple[object, ...]:
    if (timing := one.timing) is None:
        return one.name, None, None, "failed", math.nan, None
    interval = "" if one is first else f"{timing.low:.2f} to {timing.high:.2f}"
    return one.name, timing.candidate_ms, timing.ratio, interval, one.difference, one.quality


def _difference(value: float) -> str:
    return f"{value:.2g}" if is_known(value) else "unlike" if value == math.inf else UNKNOWN
