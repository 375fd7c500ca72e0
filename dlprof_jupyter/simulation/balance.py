"""How the ranks of a real job spent their steps: computing, communicating, or both at once."""

from typing import Any

import numpy as np
import pandas as pd

from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.simulation.engine import COMMUNICATION, COMPUTE
from dlprof_jupyter.simulation.reading import of_rank, ranks_of, whole_run, whole_steps
from dlprof_jupyter.simulation.tasks import collective_kind

_COLUMNS = ["step_ms", "compute_ms", "exposed_ms", "hidden_ms", "other_ms"]
_NOTABLE_SHARE = 0.05


def activity_of(profile: ProfileData, rank: int | None) -> pd.DataFrame:
    """A rank's events that compute or communicate, with that as their `cause`."""
    events = of_rank(profile.events, rank)
    on_gpu = (events["kind"] == "kernel").any()
    names = [name for name in events["name"].cat.categories if collective_kind(name)]
    is_collective = events["name"].isin(names)
    if on_gpu:
        communicates = is_collective & (events["kind"] == "kernel")
        computes = ~is_collective & (events["kind"] == "kernel")
    else:
        communicates = is_collective
        calling = events["thread"][events["name"].str.startswith("c10d::", na=False)]
        apart = set(events["thread"][is_collective]) - set(calling)
        computes = (events["kind"] == "op") & ~events["thread"].isin(apart)
        # Other operators, such as autograd's nodes, may be waiting for a collective inside.
        computes &= events["name"].str.startswith("aten::", na=False) | ~_around(
            events, is_collective
        )
    kept = events[communicates | computes]
    return kept.assign(cause=np.where(communicates[kept.index], COMMUNICATION, COMPUTE))


def steps_to_compare(
    profile: ProfileData, only: int | None = None
) -> dict[int | None, pd.DataFrame]:
    """The steps that every rank recorded; failing that, each rank's own; or its whole run."""
    steps = {rank: whole_steps(profile, rank) for rank in ranks_of(profile)}
    common = set.intersection(*(set(table["step"]) for table in steps.values()))
    common = {only} if only in common else common
    for rank, table in steps.items():
        if common:
            steps[rank] = table[table["step"].isin(common)]
        elif table.empty:
            steps[rank] = whole_run(profile, rank)
    return steps


def balance_of(profile: ProfileData, only: int | None = None) -> pd.DataFrame:
    """Means over the recorded steps, or `only` one. Compute, exposed and other make the step."""
    rows = []
    for rank, steps in steps_to_compare(profile, only).items():
        activity = activity_of(profile, rank)
        parts = [activity[activity["cause"] == cause] for cause in (COMPUTE, COMMUNICATION)]
        figures = []
        step: Any
        for step in steps.itertuples():
            window = step.start_ms, step.start_ms + step.total_ms
            compute, talk, either = (_covered(part, *window) for part in (*parts, activity))
            hidden = max(0.0, compute + talk - either)
            figures.append((step.total_ms, compute, talk - hidden, hidden, step.total_ms - either))
        rows.append((rank, len(figures), *np.mean(figures, axis=0)))
    return pd.DataFrame(rows, columns=["rank", "steps", *_COLUMNS])


def straggler_of(balance: pd.DataFrame) -> tuple[int, float] | None:
    """The rank that the others wait for, and by how much. It is the one that waits least itself."""
    waits = (balance["exposed_ms"] + balance["hidden_ms"]).to_numpy()
    last = int(waits.argmin())
    lead = float(np.median(np.delete(waits, last)) - waits[last]) if len(waits) > 1 else 0.0
    if lead <= _NOTABLE_SHARE * balance["step_ms"].median():
        return None
    return int(balance["rank"].iloc[last]), lead


def stretches(events: pd.DataFrame, start: float, end: float) -> np.ndarray:
    """The (start, end) pairs, within a window, in which at least one of the events runs."""
    starts = events["start_ms"].to_numpy()
    pairs = np.clip(np.column_stack([starts, starts + events["total_ms"].to_numpy()]), start, end)
    pairs = pairs[pairs[:, 1] > pairs[:, 0]]
    pairs = pairs[np.argsort(pairs[:, 0])]
    reached = np.maximum.accumulate(pairs[:, 1])
    opens = pairs[:, 0] > np.concatenate([[-np.inf], reached])[:-1]
    return np.column_stack([pairs[opens, 0], reached[np.roll(opens, -1)]])


def _covered(events: pd.DataFrame, start: float, end: float) -> float:
    return float(np.diff(stretches(events, start, end)).sum())


def _around(events: pd.DataFrame, collectives: "pd.Series[bool]") -> "pd.Series[bool]":
    """Whether an event holds a whole collective."""
    inner = events[collectives].sort_values("start_ms")
    ends = np.append((inner["start_ms"] + inner["total_ms"]).to_numpy(), np.inf)
    following = inner["start_ms"].to_numpy().searchsorted(events["start_ms"].to_numpy())
    return (events["start_ms"] + events["total_ms"]) >= ends[following]
