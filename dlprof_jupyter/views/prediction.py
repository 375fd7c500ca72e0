"""What `dl.predict` shows."""

from collections.abc import Iterator

from dlprof_jupyter.base.units import count, counted, duration, percent, scaled
from dlprof_jupyter.projection.results import PredictionData
from dlprof_jupyter.views.blocks import Block, Figure, Figures, Text, table_of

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
    yield table_of(
        "", "", {"Operator": None, "Predicted": duration, "Calls": count}, totals.itertuples()
    )
    kernels = result.table.groupby("basis")["kernel_ms"].sum()
    if "modelled" in kernels:
        share = percent(kernels["modelled"], kernels.sum())
        yield Text(f"{share} of the kernel time is modelled from replays at other sizes.")
    yield from (Text(note, "warning") for note in result.notes)
