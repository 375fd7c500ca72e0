"""The Simulation view: a rebuilt step, its idle time and its critical path."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from dlprof_jupyter.base.units import duration, percent
from dlprof_jupyter.simulation.results import SimulationData
from dlprof_jupyter.views.balance import balance_blocks
from dlprof_jupyter.views.blocks import Block, Figure, Figures, Table, Text, ViewOptions, table_of
from dlprof_jupyter.views.lanes import lanes_chart

_MOST_ROWS = 10


def simulation(result: SimulationData, options: ViewOptions) -> Iterator[Block]:
    yield from _words(result)
    spans = pd.concat([result.critical_path.assign(rank=-1, lane="Critical path"), result.timeline])
    yield lanes_chart("Simulated step", "Click a box or drag to zoom.", spans, options)
    yield from _tables(result)


def summary(result: SimulationData) -> list[Block]:
    return [*_words(result), *_tables(result)]


def _words(result: SimulationData) -> Iterator[Block]:
    subject = f"Step {result.step} ({result.name})"
    verdict = f"{subject} simulates to {duration(result.step_ms)}."
    if result.changes:
        verdict = (
            f"{subject} would take {duration(result.step_ms)} instead of "
            f"{duration(result.unchanged_ms)} (simulated) with: {'; '.join(result.changes)}."
        )
    if result.includes_recording:
        verdict += (
            " That holds under the profiler only: the host sets the pace, and what recording cost"
            " it is unknown. A longer run under %%dlprof measures that."
        )
    yield Text(verdict, "verdict")
    miss = round(result.unchanged_ms / result.measured_ms - 1, 3)
    # The step's own times agree by construction, which is no sign of accuracy.
    basis = f"measured; simulation {miss:+.1%}" if miss else "measured"
    step_basis = "simulated, with recording's cost" if result.includes_recording else "simulated"
    active = "Device active" if result.on_gpu else "In operators"
    share = percent(result.active_ms, result.step_ms)
    yield Figures(
        "",
        [
            Figure("Step", duration(result.step_ms), step_basis),
            Figure(active, duration(result.active_ms), f"simulated, {share} of the step"),
            Figure("As it ran", duration(result.measured_ms), basis),
        ],
    )
    yield from map(Text, result.notes)


def _tables(result: SimulationData) -> Iterator[Block]:
    def table(title: str, caption: str, times: "pd.Series[float]") -> Table:
        name: Any
        rows = []
        for name, ms in times.nlargest(_MOST_ROWS).items():
            rows.append(
                (name if isinstance(name, str) else ": ".join(name), ms, ms / result.step_ms)
            )
        return table_of(title, caption, {"Cause": None, "Time": duration, "Share": percent}, rows)

    if len(result.idle):
        idle = result.idle.set_index("cause")["total_ms"]
        yield table("Idle time", "Simulated: what the busiest rank waited for.", idle)
    path = result.critical_path.groupby(["cause", "name"])["total_ms"].sum()
    yield table("Critical path", "Simulated: its longest parts. Only these shorten the step.", path)
    if len(result.by_rank) > 1:
        yield from balance_blocks(result.by_rank)
