"""Figures that are ratios of two measurements, and can come out as what cannot be."""

import math
from typing import NamedTuple

from dlprof_jupyter.profiles.profile import ProfileData

# Recording and logging a call takes a few microseconds, and no call is faster than about one.
_MOST_MS_PER_CALL, _MOST_SLOWDOWN = 0.1, 10
# Steps vary by this much on their own.
_STEP_NOISE = 1.5


class Checked(NamedTuple):
    value: float
    """NaN if it is unknown."""
    reason: str = ""


def cores_busy(profile: ProfileData) -> Checked:
    cpu_ms, machine = profile.stats.cpu_ms, profile.environment
    if cpu_ms is None or not profile.wall_ms > 0:
        return Checked(math.nan, "the CPU time was not measured")
    busy = cpu_ms / profile.wall_ms
    if round(busy, 1) <= (machine.usable_cores or math.inf):
        return Checked(busy)
    if profile.wall_ms > 100 and busy <= (machine.logical_cores or 0):
        return Checked(math.nan, "threads ran beyond the usable cores, as in a quota's burst")
    return Checked(math.nan, "too short a time for the system's count of CPU time")


def recording_slowdown(profile: ProfileData) -> Checked:
    """`stats.slowdown`, unless the recorded calls cannot account for it."""
    stats, steps = profile.stats, profile.steps
    if stats.slowdown is None:
        return Checked(math.nan)
    if not stats.slowdown_measured:
        if stats.slowdown > _MOST_SLOWDOWN:
            return Checked(math.nan, "its estimated cost leaves almost nothing of the time")
        return Checked(stats.slowdown)
    tables = (profile.ops, profile.modules, profile.primitives, profile.kernels)
    calls = sum(table["recorded_calls"].sum() for table in tables)
    added = (stats.slowdown - 1) * (stats.step_p50_ms or 0) * steps["recorded"].sum()
    too_much = stats.slowdown > _STEP_NOISE and added > _MOST_MS_PER_CALL * calls
    if too_much or not 1 / _STEP_NOISE < stats.slowdown <= _MOST_SLOWDOWN:
        return Checked(math.nan, "the recorded steps differed from the others for another reason")
    return Checked(stats.slowdown)


def share_of(part: float | None, whole: float) -> float:
    """NaN for a part that exceeds its whole, as times of several threads can."""
    fits = part is not None and whole > 0 and 0 <= part < 1.005 * whole
    return (part or 0) / whole if fits else math.nan
