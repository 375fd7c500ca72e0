"""How each rank spent its step, in words and as a table."""

import pandas as pd

from dlprof_jupyter.base.units import duration, percent
from dlprof_jupyter.simulation.balance import straggler_of
from dlprof_jupyter.views.blocks import Table, Text, table_of

_PARTS = ("Step", "Compute", "Exposed", "Hidden", "Other")


def balance_blocks(balance: pd.DataFrame, slowest: int | None = None) -> tuple[Text, Table]:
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
        if slowest not in (None, late[0]):
            who += (
                f" Rank {slowest} is called the slowest by the whole run, which also counts a late "
                "start and work outside these steps."
            )
    verdict = f"{who} Exposed communication takes at least {share} of a step."
    return Text(verdict, "verdict"), _table(balance)


def _table(balance: pd.DataFrame) -> Table:
    table = balance[["rank", *(f"{part.lower()}_ms" for part in _PARTS)]]
    basis = "as means over the recorded steps" if balance["steps"].max() > 1 else "in one step"
    return table_of(
        "A step on each rank",
        f"Measured, {basis}. Communication is hidden while the rank also "
        "computes and exposed otherwise; both include waiting for other ranks.",
        {"Rank": None, **dict.fromkeys(_PARTS, duration)},
        ((f"Rank {rank}", *times) for rank, *times in table.itertuples(index=False)),
        essential=(0, 2, 3),
    )
