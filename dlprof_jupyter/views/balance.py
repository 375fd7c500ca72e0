"""How each rank spent its step, in words and as a table. It needs no Bokeh."""

import pandas as pd

from dlprof_jupyter.base.units import duration, percent
from dlprof_jupyter.simulation.balance import straggler_of
from dlprof_jupyter.views.blocks import Column, Row, Table, Text, number_cell, text_cell

_TITLES = {
    "step_ms": "Step",
    "compute_ms": "Compute",
    "exposed_ms": "Exposed",
    "hidden_ms": "Hidden",
    "other_ms": "Other",
}


def balance_blocks(balance: pd.DataFrame) -> tuple[Text, Table]:
    if not (balance["exposed_ms"] + balance["hidden_ms"]).any():
        verdict = "No collective was recorded, so the ranks' waiting is unknown."
        unknown = balance.assign(exposed_ms=float("nan"), hidden_ms=float("nan"))
        return Text(verdict, "verdict"), _table(unknown)
    share = percent((balance["exposed_ms"] / balance["step_ms"]).min())
    who = "No rank is clearly behind the others."
    if late := straggler_of(balance):
        who = (
            f"Rank {late[0]} is the straggler: the others spend {duration(late[1])} more of "
            "each step in collectives, waiting for it."
        )
    verdict = f"{who} Exposed communication takes at least {share} of a step."
    return Text(verdict, "verdict"), _table(balance)


def _table(balance: pd.DataFrame) -> Table:
    times = [Column(name, essential=name in ("Compute", "Exposed")) for name in _TITLES.values()]
    return Table(
        "A step on each rank",
        "Measured, as means over the recorded steps. Communication is hidden while the rank also "
        "computes and exposed otherwise; both include waiting for other ranks.",
        [Column("Rank", False, True), *times],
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
