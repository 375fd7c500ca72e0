"""The Simulation view: a rebuilt step, its idle time and its critical path."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from dlprof_jupyter.projection.simulator.engine import COMMUNICATION, COMPUTE, COPY, DATA
from dlprof_jupyter.projection.simulator.results import Simulation
from dlprof_jupyter.views.blocks import (
    Block,
    Chart,
    Column,
    Figure,
    Figures,
    Row,
    Table,
    Text,
    ViewOptions,
    number_cell,
    text_cell,
)
from dlprof_jupyter.views.charts import Box, box_chart
from dlprof_jupyter.views.static_blocks import blocks_as_html, blocks_as_text
from dlprof_jupyter.views.theme import PHASE_COLOURS
from dlprof_jupyter.views.units import duration, percent

_COLOURS = {
    COMPUTE: PHASE_COLOURS["forward"],
    COMMUNICATION: PHASE_COLOURS["backward"],
    COPY: PHASE_COLOURS["optimizer"],
    DATA: PHASE_COLOURS["data"],
}
_MOST_BOXES, _MOST_RANKS, _MOST_ROWS = 5000, 8, 10


def simulation(result: Simulation, options: ViewOptions) -> Iterator[Block]:
    yield from _words(result)
    shown = result.timeline[result.timeline["rank"].rank(method="dense") <= _MOST_RANKS]
    spans = pd.concat([result.critical_path.assign(rank=-1, lane="Critical path"), shown])
    yield lanes_chart("Simulated step", "Click a box or drag to zoom.", spans, options)
    yield from _tables(result)


def as_text(result: Simulation) -> str:
    return blocks_as_text([*_words(result), *_tables(result)])


def as_html(result: Simulation) -> str:
    return blocks_as_html([*_words(result), *_tables(result)])


def lanes_chart(title: str, caption: str, spans: pd.DataFrame, options: ViewOptions) -> Chart:
    """A row for each lane, under the name of its rank. Rank -1 goes by its lane's name."""
    end = float((spans["start_ms"] + spans["total_ms"]).max()) if len(spans) else 0.0
    if len(spans) > _MOST_BOXES:
        caption += f" The {_MOST_BOXES:,} longest of {len(spans):,} stretches are drawn."
        spans = spans.reset_index(drop=True).nlargest(_MOST_BOXES, "total_ms").sort_index()
    boxes, y = [], 0
    span: Any
    for rank, of_rank in spans.groupby("rank"):
        heading = of_rank["lane"].iloc[0] if rank == -1 else f"Rank {rank}"
        boxes.append(Box(0, end, y, heading, "transparent", heading, ""))
        for lane, in_lane in of_rank.groupby("lane", sort=False):
            y += 1
            for span in in_lane.itertuples():
                left, right = round(span.start_ms, 4), round(span.start_ms + span.total_ms, 4)
                detail = f"{duration(span.total_ms)}, {lane}"
                name = span.name[:160]
                boxes.append(Box(left, right, y, name, _colour(span.cause), name, detail))
        y += 1
    legend = [(cause, _colour(cause)) for cause in spans["cause"].unique()]
    return Chart(title, caption, box_chart(boxes, end, options.dark), legend, full_width=True)


def _colour(cause: str) -> str:
    return _COLOURS.get(cause, PHASE_COLOURS["other"])


def _words(result: Simulation) -> Iterator[Block]:
    subject = f"Step {result.step} of {result.name}"
    verdict = f"{subject} simulates to {duration(result.step_ms)}."
    if result.changes:
        verdict = (
            f"{subject} would take {duration(result.step_ms)} instead of "
            f"{duration(result.unchanged_ms)} (simulated) with: {'; '.join(result.changes)}."
        )
    yield Text(verdict, "verdict")
    miss = result.unchanged_ms / result.measured_ms - 1 if result.measured_ms else 0
    # A CPU step that was scaled to the run, or kept its own gaps, agrees by construction.
    is_tested = result.on_gpu or abs(miss) > 1e-6
    basis = f"measured; simulation {miss:+.1%}" if is_tested else "measured"
    active = "Device active" if result.on_gpu else "In operators"
    share = percent(result.active_ms, result.step_ms)
    yield Figures(
        "",
        [
            Figure("Step", duration(result.step_ms), "simulated"),
            Figure(active, duration(result.active_ms), f"simulated, {share} of the step"),
            Figure("As it ran", duration(result.measured_ms), basis),
        ],
    )
    yield from map(Text, result.notes)


def _tables(result: Simulation) -> Iterator[Table]:
    def table(title: str, caption: str, times: "pd.Series[float]") -> Table:
        rows = [
            Row(
                [
                    text_cell(name if isinstance(name, str) else ": ".join(name)),  # type: ignore[arg-type]
                    number_cell(ms, duration),
                    number_cell(ms / result.step_ms, percent),
                ]
            )
            for name, ms in times.nlargest(_MOST_ROWS).items()
        ]
        columns = [Column("Cause", False, True), Column("Time", essential=True), Column("Share")]
        return Table(title, caption, columns, rows)

    if len(result.idle):
        idle = result.idle.set_index("cause")["total_ms"]
        yield table("Idle time", "Simulated: what the busiest rank waited for.", idle)
    path = result.critical_path.groupby(["cause", "name"])["total_ms"].sum()
    yield table("Critical path", "Simulated: its longest parts. Only these shorten the step.", path)
