"""The Projection view: measured against projected, the roofline, and what could be fused."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from dlprof_jupyter.base.units import count, counted, duration, percent, rate, scaled
from dlprof_jupyter.projection.results import ProfileWithProjection, ProjectionData, efficiency_of
from dlprof_jupyter.projection.roofline import Ceilings
from dlprof_jupyter.views.blocks import (
    Action,
    Block,
    Chart,
    Columns,
    Figure,
    Figures,
    Row,
    Table,
    Text,
    ViewOptions,
    first_columns,
    row_of,
    table_of,
)
from dlprof_jupyter.views.charts import Bar, Line, Point, bar_chart, line_chart
from dlprof_jupyter.views.theme import ACCENT, PHASE_COLOURS, colour_of, ink, legend_of

_BARS, _SUMMARY_ROWS, _MOST_ROWS, _MOST_POINTS = 8, 6, 300, 200
_LEAST_SHARE = 0.005
_TO_WIN = PHASE_COLOURS["data"]
_BEST_CASE = "A best case: each call replayed alone, with warm caches and no page faults."


def projection(profile: ProfileWithProjection, options: ViewOptions) -> Iterator[Block]:
    result = profile.projection
    if len(profile.kernels):
        yield Text("This work ran on a GPU, which replay does not cover. Use dl.simulate.")
        return
    if result is None:
        yield Text("How fast could this be, on this machine?", "verdict")
        yield Text(
            "Each distinct operator is replayed alone in a separate process, for a few seconds "
            "and at most a minute. The cell is not run again."
        )
        yield Action("Project", "project")
        return
    blocks = results(result, options)
    yield next(blocks)
    yield Action("Project again", "project")
    yield from blocks


def results(result: ProjectionData, options: ViewOptions) -> Iterator[Block]:
    yield from _headline(result)
    yield _gains_chart(result, options)
    if result.ceilings:
        yield _roofline_chart(result, result.ceilings, options)
    if len(result.step_curve) > 1:
        yield _curve_chart(result, options)
    yield _replays_table("By time to be won", result.table, _MOST_ROWS)
    if len(result.primitives) and result.primitives is not result.table:
        yield _replays_table("Library calls", result.primitives, _MOST_ROWS)
    if len(result.fusions):
        yield _fusions_table(result.fusions, _MOST_ROWS)
    if result.ceilings:
        yield Figures("Measured ceilings", list(_ceiling_figures(result.ceilings)))


def summary(result: ProjectionData) -> Iterator[Block]:
    yield from _headline(result)
    yield _replays_table("By time to be won", result.table, _SUMMARY_ROWS, brief=True)
    if len(worthwhile := result.fusions[result.fusions["worthwhile"]]):
        yield _fusions_table(worthwhile, _SUMMARY_ROWS // 2, brief=True)


def previews(profile: ProfileWithProjection, most_threads: int) -> list[str]:
    """A sentence for each position of the thread slider."""
    curve = profile.projection.step_curve if profile.projection else {}
    if len(curve) < 2:
        return []
    counts = sorted(curve, reverse=True)
    what = "a step" if profile.stats.step_p50_ms else "for the cell"

    def sentence(threads: int) -> str:
        if not counts[-1] <= threads <= counts[0]:
            return f"No prediction for {counted(threads, 'thread')}: more than the usable cores."
        # By Amdahl's law, time is linear in one over the threads.
        ms = np.interp(1 / threads, [1 / n for n in counts], [curve[n] for n in counts])
        basis = "Predicted"
        if threads == profile.environment.intra_threads:
            is_corrected = ms < (profile.stats.step_p50_ms or 0)
            basis = "Measured, less recording" if is_corrected else "Measured"
        return f"{basis}: {duration(ms)} {what} with {counted(threads, 'thread')}"

    return [sentence(threads) for threads in range(1, most_threads + 1)]


def _headline(result: ProjectionData) -> Iterator[Block]:
    table, threads = result.table, counted(result.threads, "thread")
    what = "Library calls" if table is result.primitives else "Operators"
    efficiency, reason = efficiency_of(table)
    if result.coverage > 0:
        how = "at best" if result.projected_ms <= result.measured_ms else "replayed,"
        yield Text(
            f"{what} took {duration(result.measured_ms)}; {how} they take "
            f"{duration(result.projected_ms)} here on {threads}.",
            "verdict",
        )
    else:
        yield Text("Nothing could be replayed.", "verdict")
    figures = [
        Figure("Efficiency", percent(efficiency), reason or "replayed over measured time"),
        Figure("Coverage", percent(result.coverage), "of the measured time was replayed"),
    ]
    if np.isfinite(result.step_ms):
        figures.append(Figure("Real step", duration(result.step_ms), f"expected on {threads}"))
    by_bound = table.groupby("bound")["measured_ms"].sum()
    figures += [
        Figure(f"{str(bound).capitalize()}-bound", percent(ms, result.measured_ms), "of the time")
        for bound, ms in by_bound.items()
    ]
    yield Figures("", figures)
    yield Text(f"{_BEST_CASE} What was not replayed keeps its measured time.")
    yield from (Text(note, "warning") for note in result.notes)


def _by_name(table: pd.DataFrame) -> pd.DataFrame:
    sums = ["calls", "measured_ms", "projected_ms", "gain_ms"]
    return table.groupby("name")[sums].sum().sort_values("gain_ms", ascending=False)


def _gains_chart(result: ProjectionData, options: ViewOptions) -> Chart:
    bars = []
    for name, _, measured, projected, gain in _by_name(result.table).head(_BARS).itertuples():
        won = max(0.0, gain)
        segments = [
            (measured - won, ACCENT, f"Projected {duration(projected)}"),
            (won, _TO_WIN, f"{duration(won)} to be won, of {duration(measured)}"),
        ]
        bars.append(Bar(name, f"{duration(measured)} → {duration(projected)}", segments))
    return Chart(
        "Measured against projected",
        "A whole bar is the measured time.",
        bar_chart(bars, options.dark),
        [("projected", ACCENT), ("to be won", _TO_WIN)],
    )


def _roofline_chart(result: ProjectionData, ceilings: Ceilings, options: ViewOptions) -> Chart:
    table = result.table
    placed = table[(table["flops"] > 0) & (table["bytes"] > 0)]
    # The least of them lie orders of magnitude lower, and would squash the rest.
    placed = placed[placed["measured_ms"] > _LEAST_SHARE * placed["measured_ms"].max()]
    placed = placed.nlargest(_MOST_POINTS, "measured_ms")
    row: Any
    points = []
    for row in placed.itertuples():
        speed = row.flops / row.measured_ms / 1e6
        size = round(5 + 16 * (row.measured_ms / result.measured_ms) ** 0.5)
        detail = f"{_inputs(row)}: {rate(speed)} GFLOP/s, {row.bound}-bound"
        colour = colour_of(row.phase)
        points.append(Point(row.flops / row.bytes, speed, colour, "circle", size, row.name, detail))
    dtype = placed.groupby("dtype")["flops"].sum().idxmax() if placed["dtype"].any() else "float32"
    peak = ceilings.peak(str(dtype)) / 1e9
    left = min([0.1, *(point.x for point in points)])
    right = max([100.0, *(point.x for point in points)])
    roofs = []
    for level in ceilings.levels:
        if not (slope := level.bytes_per_second / 1e9) > 0:
            continue
        xs = [left, min(right, max(left, peak / slope)), right]
        ys = [min(peak, slope * x) for x in xs]
        roofs.append(Line(xs, ys, ink(options.dark).muted, dashed=level.bytes is not None))
    labels = ("FLOPs per byte", "GFLOP/s")
    caches = ", ".join(level.name for level in ceilings.levels[:-1])
    return Chart(
        "Roofline",
        f"Measured speed under this machine's {dtype} roofs: memory solid, {caches} dashed. "
        "Larger points took longer.",
        line_chart(roofs, points, labels, options.dark, log=(True, True)),
        legend_of(placed["phase"]),
    )


def _curve_chart(result: ProjectionData, options: ViewOptions) -> Chart:
    counts, times = zip(*sorted(result.step_curve.items()), strict=True)
    points = [
        Point(threads, ms, ACCENT, "circle", 7, counted(threads, "thread"), duration(ms))
        for threads, ms in zip(counts, times, strict=True)
    ]
    plot = line_chart([Line(counts, times, ACCENT)], points, ("Threads", "Time (ms)"), options.dark)
    return Chart("Step time by threads", "Predicted from the measured step and the replays.", plot)


def _inputs(row: Any) -> str:
    return str(row.problem if hasattr(row, "problem") else row.shapes or "")


def _replays_table(title: str, table: pd.DataFrame, most: int, brief: bool = False) -> Table:
    columns: Columns = {
        "Name": None,
        **dict.fromkeys(("To win", "Measured", "Projected"), duration),
        **dict.fromkeys(("Efficiency", "Coverage"), percent),
        "Bound": None,
        **({} if brief else {"Calls": count, "Note": None}),
    }

    def details(row: Any) -> Row:
        name = f"{_inputs(row)} ({row.phase})" if row.phase != "undef" else _inputs(row)
        figures = row.gain_ms, row.measured_ms, row.projected_ms, row.efficiency, row.coverage
        notes = [row.note] if isinstance(row.note, str) else []
        if row.coverage and np.isnan(row.efficiency):
            notes.append("the replay was slower than the run")
        return row_of(columns, (name, *figures, row.bound, row.calls, "; ".join(notes) or None))

    rows, groups = [], dict(tuple(table.groupby("name")))
    for name, calls, measured, projected, gain in _by_name(table).head(most).itertuples():
        group = groups[name]
        covered = (group["coverage"] * group["measured_ms"]).sum() / (measured or 1)
        figures = gain, measured, projected, efficiency_of(group)[0], covered
        bounds = group.groupby("bound")["measured_ms"].sum()
        values = name, *figures, bounds.idxmax() if len(bounds) else None, calls, None
        children = () if brief else map(details, group.head(60).itertuples())
        rows.append(row_of(columns, values, children))
    return table_of(title, "" if brief else _BEST_CASE, columns, rows)


def _fusions_table(fusions: pd.DataFrame, most: int, brief: bool = False) -> Table:
    top: list[Any] = list(fusions.head(most).itertuples())
    columns: Columns = {
        **dict.fromkeys(("Where", "Kind")),
        **dict.fromkeys(("Ceiling", "In training"), lambda ratio: f"{ratio:.2f}×"),
        **dict.fromkeys(("Saves", "Measured"), duration),
        **dict.fromkeys(("Bytes saved", "Bytes in training"), lambda size: scaled(size, "B")),
        "Why": None,
    }
    rows = [
        (
            *(f"{row.module or row.shape}: {row.operators}", row.kind),
            *(row.ceiling, row.training_ceiling, row.saving_ms, row.measured_ms),
            *(row.bytes_saved, row.training_bytes_saved),
            row.reason if row.worthwhile else f"Not worth it. {row.reason}",
        )
        for row in top
    ]
    caption = "Roofline ceilings for the forward pass, which real kernels do not reach. "
    caption += "Rows overlap, so their savings do not add up."
    columns = first_columns(columns, 5 if brief else None)
    return table_of("Fusion candidates", caption, columns, rows, (0, 2))


def _ceiling_figures(ceilings: Ceilings) -> Iterator[Figure]:
    for dtype, peak in ceilings.flops_per_second.items():
        yield Figure(dtype, scaled(peak, "OP/s" if dtype == "int8" else "FLOP/s"))
    for level in ceilings.levels:
        size = scaled(level.bytes, "B") if level.bytes else ""
        if not level.bytes_per_second > 0:
            size = "too little is free to measure beyond the caches"
        yield Figure(level.name, scaled(level.bytes_per_second, "B/s"), size)
    yield Figure("Smallest call", duration(ceilings.call_ms))
