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

_MOST_RANKS = 16


def ranks(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    if profile.events["rank"].nunique() < 2:
        yield Text("Comparing ranks needs their timelines, and this profile holds only totals.")
        return
    yield from balance_blocks(balance_of(profile))
    yield timelines(profile, options)


def timelines(profile: ProfileData, options: ViewOptions) -> Chart:
    rows: list[tuple[Any, ...]] = []
    for rank, steps in list(steps_to_compare(profile).items())[:_MOST_RANKS]:
        step: Any = steps.iloc[len(steps) // 2]
        start, end = step.start_ms, step.start_ms + step.total_ms
        activity = activity_of(profile, rank)
        for cause in (COMPUTE, COMMUNICATION):
            pairs = stretches(activity[activity["cause"] == cause], start, end)
            rows += [(rank, cause, cause, cause, a - start, b - a) for a, b in pairs]
    spans = pd.DataFrame(rows, columns=["rank", "lane", "name", "cause", "start_ms", "total_ms"])
    caption = "Measured. Each rank is drawn from the start of its own step."
    return lanes_chart("One step on each rank", caption, spans, options)
