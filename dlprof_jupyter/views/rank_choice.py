"""A view of one rank or of all, and each rank's totals."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import pandas as pd

from dlprof_jupyter.base.units import duration
from dlprof_jupyter.profiles.profile import P, ProfileData, part_of_rank
from dlprof_jupyter.views.blocks import Block, Dropdown, Table, Text, ViewOptions, table_of

_ALL = -1


def of_chosen_rank(
    view: Callable[[P, ViewOptions], Iterable[Block]], table: str, profile: P, options: ViewOptions
) -> Iterator[Block]:
    """`table` is the one that the view is about."""
    ranks, slowest = getattr(profile, table)["rank"].dropna().unique(), profile.stats.slowest_rank
    names = {
        int(rank): f"Rank {rank}" + ", the slowest" * int(rank == slowest) for rank in sorted(ranks)
    }
    chosen = next(one for one in (options.choice, slowest, _ALL) if one == _ALL or one in names)
    yield Dropdown("Rank", [(_ALL, "All ranks"), *names.items()], chosen)
    if chosen == _ALL:
        yield Text(f"All {len(names)} ranks added up. Shares are of their times together.")
        yield from view(replace(profile, wall_ms=profile.wall_ms * len(names)), options)
    else:
        yield Text(f"{names[chosen]}.")
        yield from view(part_of_rank(profile, chosen), options)
    yield totals_by_rank(profile)


def totals_by_rank(profile: ProfileData) -> Table:
    operators = profile.ops[profile.ops["kind"] != "label"]
    parts = {
        "Operators": operators.groupby("rank")["self_ms"],
        "oneDNN and MKL": profile.primitives.groupby("rank")["total_ms"],
        "GPU kernels": profile.kernels.groupby("rank")["total_ms"],
    }
    totals = pd.DataFrame({name: one.sum() for name, one in parts.items() if len(one)})
    return table_of(
        "Totals for each rank",
        "Over the whole run. The columns overlap, so do not add them.",
        {"Rank": None, **dict.fromkeys(totals.columns, duration)},
        ((f"Rank {rank}", *times) for rank, *times in totals.itertuples()),
        essential=range(4),
    )
