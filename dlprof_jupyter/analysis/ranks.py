"""Puts the ranks of a job on one clock, and finds the one that the others wait for."""

import math

import numpy as np

from dlprof_jupyter.analysis.breakdowns import NS_PER_MS
from dlprof_jupyter.profiles.profile import ProfileData

# On a GPU the host only launches a collective, and the kernel does the waiting.
_COLLECTIVE = r"(?:void )?[nr]ccl(?:Dev)?Kernel|(?:gloo|mpi|ucc):|oneccl_bindings"
# Ranks of one job that miss each other by more than this have clocks that disagree.
_LONGEST_GAP_MS = 60_000


def clock_offsets(profiles: list[ProfileData], one_job: bool) -> list[float] | None:
    """How long after the first each one began, if they share a clock."""
    origins = [p.stats.origin_ns for p in profiles if p.stats.origin_ns is not None]
    if len(origins) < len(profiles):
        return None
    offsets = [(origin - min(origins)) / NS_PER_MS for origin in origins]
    first_end = min(at + p.wall_ms for at, p in zip(offsets, profiles, strict=True))
    return offsets if max(offsets) - first_end <= (_LONGEST_GAP_MS if one_job else 0) else None


def slowest_of(profiles: list[ProfileData], offsets: list[float]) -> int:
    """The place of the one that would end last if none had to wait for another."""
    waits = [_collective_ms(profile) for profile in profiles]

    def lateness(place: int) -> tuple[float, float]:
        profile = profiles[place]
        length = 0 if math.isnan(profile.wall_ms) else profile.wall_ms
        # A late start holds up nobody unless the ranks meet.
        end = length + offsets[place] - waits[place] if all(waits) else length
        return end, profile.primitives["total_ms"].sum()

    return max(range(len(profiles)), key=lateness)


def _collective_ms(profile: ProfileData) -> float:
    if profile.stats.sampled:
        tables = (profile.ops, profile.kernels)
        return sum(float(t["total_ms"][t["name"].str.match(_COLLECTIVE)].sum()) for t in tables)
    events = profile.events
    found = events[events["name"].str.match(_COLLECTIVE, na=False)].sort_values("start_ms")
    starts = found["start_ms"].to_numpy()
    reached = np.maximum.accumulate(starts + found["total_ms"].to_numpy())
    return float((reached - np.maximum(starts, np.append(-np.inf, reached)[:-1])).sum())
