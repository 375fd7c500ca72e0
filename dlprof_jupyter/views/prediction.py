"""What `dl.predict` shows."""

from collections.abc import Iterator

from dlprof_jupyter.base.units import count, counted, duration, percent, scaled
from dlprof_jupyter.projection.results import PredictionData
from dlprof_jupyter.views.blocks import (
    Block,
    Column,
    Figure,
    Figures,
    Row,
    Table,
    Text,
    number_cell,
    text_cell,
)

_ROWS = 6


def summary(result: PredictionData) -> Iterator[Block]:
    low, high = result.interval_ms
    yield Text(
        f"Predicted: {duration(result.step_ms)} a step on {counted(result.threads, 'thread')} "
        f"({duration(low)} to {duration(high)}).",
        "verdict",
    )
    parts = [
        Figure(part[0].upper() + part[1:], duration(ms), percent(ms, result.step_ms))
        for part, ms in result.parts.items()
    ]
    yield Figures("", [*parts, Figure("Peak memory", scaled(result.peak_bytes, "B"), "tensors")])
    totals = result.table.groupby("name")[["total_ms", "calls"]].sum().nlargest(_ROWS, "total_ms")
    rows = [
        Row([text_cell(name), number_cell(ms, duration), number_cell(calls, count)])
        for name, ms, calls in totals.itertuples()
    ]
    columns = [Column("Operator", numeric=False), Column("Predicted"), Column("Calls")]
    yield Table("", "", columns, rows)
    kernels = result.table.groupby("basis")["kernel_ms"].sum()
    if "modelled" in kernels:
        share = percent(kernels["modelled"], kernels.sum())
        yield Text(f"{share} of the kernel time is modelled from replays at other sizes.")
    yield from (Text(note, "warning") for note in result.notes)
