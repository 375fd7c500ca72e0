"""The plain record of a run, whether it was recorded here or read from a file."""

import math
import os
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeVar

import pandas as pd

from dlprof_jupyter.profiles import saved
from dlprof_jupyter.profiles.facts import Damage, Environment, Stats
from dlprof_jupyter.profiles.tables import SCHEMAS, from_rows

ModelIdentity = frozenset[int]
"""A number for each module of a model that owns parameters."""
P = TypeVar("P", bound="ProfileData")


@dataclass(eq=False, repr=False, kw_only=True)
class ProfileData:
    """Where the time went. Times are milliseconds; an unknown value is NaN or None."""

    name: str
    source: Literal["run", "log", "trace"]
    wall_ms: float = math.nan
    stats: Stats = field(default_factory=Stats)
    environment: Environment = field(default_factory=Environment)
    notes: list[str] = field(default_factory=list)
    damaged: list[Damage] = field(default_factory=list)
    phases: pd.DataFrame = field(default_factory=partial(from_rows, "phases"))
    modules: pd.DataFrame = field(default_factory=partial(from_rows, "modules"))
    ops: pd.DataFrame = field(default_factory=partial(from_rows, "ops"))
    primitives: pd.DataFrame = field(default_factory=partial(from_rows, "primitives"))
    partitions: pd.DataFrame = field(default_factory=partial(from_rows, "partitions"))
    kernels: pd.DataFrame = field(default_factory=partial(from_rows, "kernels"))
    steps: pd.DataFrame = field(default_factory=partial(from_rows, "steps"))
    lines: pd.DataFrame = field(default_factory=partial(from_rows, "lines"))
    memory: pd.DataFrame = field(default_factory=partial(from_rows, "memory"))
    memory_curve: pd.DataFrame = field(default_factory=partial(from_rows, "memory_curve"))
    events: pd.DataFrame = field(default_factory=partial(from_rows, "events"))
    call_sites: pd.DataFrame = field(default_factory=partial(from_rows, "call_sites"))
    dataflow: pd.DataFrame = field(default_factory=partial(from_rows, "dataflow"))
    models: dict[str, ModelIdentity] = field(default_factory=dict)
    """By the path of each outermost module. They stand for live objects, so are not saved."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole profile to one file, which `load` reads back equal."""
        saved.write(path, _header(self), tables_of(self))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ProfileData):
            return NotImplemented
        theirs = tables_of(other)
        return _header(self) == _header(other) and all(
            table.equals(theirs[name]) for name, table in tables_of(self).items()
        )


def tables_of(profile: ProfileData) -> dict[str, pd.DataFrame]:
    return {name: getattr(profile, name) for name in SCHEMAS}


def slowest_rank_of(profile: P) -> P:
    """The part of a profile that its wall time describes: ranks overlap, so they never add up."""
    rank = profile.stats.slowest_rank
    return profile if rank is None else part_of_rank(profile, rank)


def part_of_rank(profile: P, rank: int) -> P:
    """Only its tables are that rank's: single figures stay the slowest's."""
    kept: dict[str, Any] = {
        name: table[table["rank"].eq(rank).fillna(False)].reset_index(drop=True)
        for name, table in tables_of(profile).items()
        if "rank" in table
    }
    return replace(profile, **kept)


def from_saved(header: saved.Header, tables: dict[str, Any]) -> ProfileData:
    return ProfileData(
        name=header.name,
        source=header.source,
        wall_ms=math.nan if header.wall_ms is None else header.wall_ms,
        stats=header.stats,
        environment=header.environment,
        notes=header.notes,
        damaged=header.damaged,
        **tables,
    )


def _header(profile: ProfileData) -> saved.Header:
    return saved.Header(
        name=profile.name,
        source=profile.source,
        wall_ms=None if math.isnan(profile.wall_ms) else float(profile.wall_ms),
        stats=profile.stats,
        environment=profile.environment,
        notes=profile.notes,
        damaged=profile.damaged,
    )
