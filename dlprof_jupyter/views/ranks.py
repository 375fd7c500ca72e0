"""The Ranks view: what each rank of a real job did, and which one the others waited for."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from dlprof_jupyter.profiles.profile import Profile
from dlprof_jupyter.projection.simulator.balance import (
    activity_of,
    balance_of,
    steps_to_compare,
    straggler_of,
    stretches,
)
from dlprof_jupyter.projection.simulator.engine import COMMUNICATION, COMPUTE
from dlprof_jupyter.views.blocks import (
    Block,
    Chart,
    Column,
    Row,
    Table,
    Text,
    ViewOptions,
    number_cell,
    text_cell,
)
from dlprof_jupyter.views.lanes import lanes_chart
from dlprof_jupyter.views.static_blocks import blocks_as_text
from dlprof_jupyter.views.units import duration, percent

MOST_RANKS = 16
_TITLES = {
    "step_ms": "Step",
    "compute_ms": "Compute",
    "exposed_ms": "Exposed",
    "hidden_ms": "Hidden",
    "other_ms": "Other",
}


def ranks(profile: Profile, options: ViewOptions) -> Iterator[Block]:
    if profile.events["rank"].nunique() < 2:
        yield Text("Comparing ranks needs their timelines, and this profile holds only totals.")
        return
    yield from balance_blocks(balance_of(profile))
    yield timelines(profile, options)


def as_text(profile: Profile) -> str:
    return blocks_as_text(balance_blocks(balance_of(profile)))


def timelines(profile: Profile, options: ViewOptions) -> Chart:
    rows: list[tuple[Any, ...]] = []
    for rank, steps in list(steps_to_compare(profile).items())[:MOST_RANKS]:
        step: Any = steps.iloc[len(steps) // 2]
        start, end = step.start_ms, step.start_ms + step.total_ms
        activity = activity_of(profile, rank)
        for cause in (COMPUTE, COMMUNICATION):
            pairs = stretches(activity[activity["cause"] == cause], start, end)
            rows += [(rank, cause, cause, cause, a - start, b - a) for a, b in pairs]
    spans = pd.DataFrame(rows, columns=["rank", "lane", "name", "cause", "start_ms", "total_ms"])
    caption = "Measured. Each rank is drawn from the start of its own step."
    return lanes_chart("One step on each rank", caption, spans, options)


def balance_blocks(balance: pd.DataFrame) -> Iterator[Block]:
    if not (balance["exposed_ms"] + balance["hidden_ms"]).any():
        yield Text("No collective was recorded, so the ranks' waiting is unknown.", "verdict")
        balance = balance.assign(exposed_ms=float("nan"), hidden_ms=float("nan"))
    else:
        share = percent((balance["exposed_ms"] / balance["step_ms"]).min())
        late = straggler_of(balance)
        who = "No rank is clearly behind the others."
        if late:
            who = (
                f"Rank {late[0]} is the straggler: the others spend {duration(late[1])} more of "
                "each step in collectives, waiting for it."
            )
        yield Text(f"{who} Exposed communication takes at least {share} of a step.", "verdict")
    yield Table(
        "A step on each rank",
        "Measured, as means over the recorded steps. Communication is hidden while the rank also "
        "computes and exposed otherwise; both include waiting for other ranks.",
        [
            Column("Rank", False, True),
            *(
                Column(title, essential=title in ("Compute", "Exposed"))
                for title in _TITLES.values()
            ),
        ],
        [
            Row(
                [
                    text_cell(f"Rank {row['rank']}"),
                    *(number_cell(row[n], duration) for n in _TITLES),
                ]
            )
            for row in balance.to_dict("records")
        ],
    )
