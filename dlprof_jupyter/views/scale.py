"""The Scale view, ranks against threads; and time to train and sharding plans as text."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pandas as pd

from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.base.units import UNKNOWN, count, counted, duration, is_known, percent, scaled
from dlprof_jupyter.distributed.results import ScalingData
from dlprof_jupyter.distributed.sharding_plan import ShardingPlanData
from dlprof_jupyter.distributed.training_time import TrainingTimeData
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.simulation.simulating import critical_path_of
from dlprof_jupyter.views.blocks import (
    Block,
    Chart,
    Code,
    Heading,
    Table,
    Text,
    ViewOptions,
    table_of,
)
from dlprof_jupyter.views.charts import HeatCell, heat_map
from dlprof_jupyter.views.lanes import lanes_chart
from dlprof_jupyter.views.ranks import ranks

_Columns = dict[str, tuple[str, Callable[[Any], str] | None]]


def scale(result: ScalingData, options: ViewOptions) -> Iterator[Block]:
    yield from _verdict(result)
    cells = [
        HeatCell(
            str(row["ranks"]),
            str(row["threads"]),
            row["throughput"],
            _times(row["throughput"]),
            row["problem"]
            if isinstance(row["problem"], str)
            else f"{duration(row['step_ms'])} a step",
        )
        for row in result.table.to_dict("records")
    ]
    plot = heat_map(cells, ("Ranks", "Threads"), options.dark)
    yield Chart("Throughput", "Measured, against the smallest layout.", plot)
    yield from _details(result)
    if result.profile is not None:
        yield from _inside_a_step(result.profile, options)


def _inside_a_step(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    """The table, the timelines and the path are all of the same step."""
    step, path = None, None
    with suppress(DlprofError):
        step, path = critical_path_of(profile)
    yield Heading(f"Inside a step on {profile.events['rank'].nunique()} ranks")
    yield from ranks(profile, options, step)
    if path is not None:
        caption = (
            "Simulated: the chain of work that sets this step's length. Where a rank only waits "
            "in a collective, the chain follows the rank that it waits for."
        )
        yield lanes_chart("Critical path", caption, path, options)


def summary(result: ScalingData) -> list[Block]:
    return [*_verdict(result), *_details(result)]


def training_time(result: TrainingTimeData) -> list[Block]:
    columns: _Columns = {
        "ranks": ("Ranks", count),
        "local_batch": ("Local batch", count),
        "global_batch": ("Global batch", count),
        "samples_per_s": ("Samples/s", count),
    }
    if result.ranks is None:
        verdict = (
            "No (global batch, epochs) points were given, so the time to train is unknown and "
            "nothing is recommended: a larger batch may need more epochs."
        )
    else:
        columns |= {"epochs": ("Epochs", count), "total_ms": ("Time to train", _long_duration)}
        is_last = result.ranks == result.table["ranks"].max()
        verdict = (
            f"Train on {counted(result.ranks, 'rank')} with a local batch of {result.local_batch}: "
            f"{_long_duration(result.total_ms)}, projected. "
        ) + (
            "More ranks lie outside most_ranks or the points given."
            if is_last
            else "More ranks stop helping here: they gain less than 10%."
        )
    caption = (
        f"Projected at {counted(result.largest.threads, 'thread')} a rank, from runs on up to "
        f"{counted(result.largest.ranks, 'rank')}, with the links between machines as fast as "
        "those within this one."
    )
    return [Text(verdict, "verdict"), _table("", caption, result.table, columns)]


def sharding(plan: ShardingPlanData) -> list[Block]:
    columns: _Columns = {
        "name": ("Candidate", None),
        "projected_ms": ("Projected", duration),
        "measured_ms": ("Measured", duration),
        "most_bytes": ("Fullest rank", lambda size: scaled(size, "B")),
        "fits": ("Fits", lambda fits: "yes" if fits else "no"),
    }
    held = [[n for n, place in enumerate(plan.placement) if place == r] for r in range(plan.ranks)]
    return [
        Text(f"{plan.name} is projected fastest: {duration(plan.step_ms)} a step.", "verdict"),
        Text("\n".join(f"Rank {rank}: tables {own}" for rank, own in enumerate(held))),
        _table("", "Lookups, their exchange and their update.", plan.table, columns),
        *map(Text, plan.notes),
    ]


def _verdict(result: ScalingData) -> Iterator[Block]:
    ran = result.table.dropna(subset="step_ms")
    best: Any
    runner_up: Any
    words = f"{counted(result.ranks, 'rank')} × {counted(result.threads, 'thread')}"
    if len(ran) == 1:
        yield Text(f"Only {words} ran, so there is nothing to compare.", "verdict")
    elif result.notes:
        yield Text(f"{words} has the highest throughput, but within the noise.", "verdict")
    else:
        best, runner_up = ran.nlargest(2, "throughput").itertuples()
        lead = _times(best.throughput / runner_up.throughput)
        gain = f"{lead} that of the next, {runner_up.ranks} × {runner_up.threads}"
        yield Text(f"{words} has the highest throughput: {gain}, measured.", "verdict")
    yield from map(Text, result.notes)
    for row in result.table.dropna(subset="problem").to_dict("records"):
        yield Text(f"{row['ranks']} × {row['threads']} did not run. {row['problem']}", "warning")


def _details(result: ScalingData) -> Iterator[Block]:
    columns: _Columns = {
        "layout": ("Ranks × threads", None),
        "throughput": ("Throughput", _times),
        "step_ms": ("Step", duration),
        "weak_efficiency": ("Weak", percent),
        "strong_efficiency": ("Strong", percent),
        "strong_basis": ("Strong is", None),
        "peak_bytes": ("Memory", lambda size: scaled(size, "B")),
    }
    caption = (
        "Measured, with a whole batch on every rank. Weak: one rank's step time over this one's. "
        "Strong: the speed-up on one shared batch, over the growth in cores."
    )
    ran = result.table.dropna(subset="step_ms")
    names = ran["ranks"].astype(str) + " × " + ran["threads"].astype(str)
    yield _table("Layouts", caption, ran.assign(layout=names), columns)
    yield Text("To start a DDP script in the best layout:")
    yield Code(result.command())


def _table(title: str, caption: str, table: pd.DataFrame, columns: _Columns) -> Table:
    rows = table[list(columns)].itertuples(index=False)
    return table_of(title, caption, dict(columns.values()), rows)


def _times(value: Any) -> str:
    return f"{value:.2f}×" if is_known(value) else UNKNOWN


def _long_duration(ms: float) -> str:
    if ms < 120_000:
        return duration(ms)
    return f"{ms / 60_000:.0f} min" if ms < 7_200_000 else f"{ms / 3_600_000:,.1f} h"
