"""The Ranks view: what each rank of a real job did, and which one the others waited for."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.simulation.balance import activity_of, balance_of, steps_to_compare, stretches
from dlprof_jupyter.simulation.engine import COMMUNICATION, COMPUTE
from dlprof_jupyter.views.balance import balance_blocks
from dlprof_jupyter.views.blocks import Block, Chart, Text, ViewOptions
from dlprof_jupyter.views.lanes import lanes_chart
from dlprof_jupyter.views.rank_choice import totals_by_rank


def ranks(profile: ProfileData, options: ViewOptions, step: int | None = None) -> Iterator[Block]:
    if profile.events["rank"].nunique() < 2:
        yield totals_by_rank(profile)
        yield Text("Who waited for whom is unknown: this profile holds no timelines.")
        return
    yield from balance_blocks(balance_of(profile, step), profile.stats.slowest_rank)
    yield timelines(profile, options, step)
    if step is None:
        yield totals_by_rank(profile)


def timelines(profile: ProfileData, options: ViewOptions, only: int | None = None) -> Chart:
    rows: list[tuple[Any, ...]] = []
    for rank, steps in steps_to_compare(profile, only).items():
        step: Any = steps.iloc[len(steps) // 2]
        start, end = step.start_ms, step.start_ms + step.total_ms
        activity = activity_of(profile, rank)
        for cause in (COMPUTE, COMMUNICATION):
            pairs = stretches(activity[activity["cause"] == cause], start, end)
            rows += [(rank, cause, cause, cause, a - start, b - a) for a, b in pairs]
    spans = pd.DataFrame(rows, columns=["rank", "lane", "name", "cause", "start_ms", "total_ms"])
    caption = "Measured. Each rank is drawn from the start of its own step."
    return lanes_chart("One step on each rank", caption, spans, options)
