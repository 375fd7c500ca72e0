"""Whether two runs' steps do the same work, and so what their times can be divided by."""

from typing import NamedTuple

import pandas as pd

from dlprof_jupyter.analysis.step_times import main_steps
from dlprof_jupyter.base.units import count
from dlprof_jupyter.profiles.profile import ProfileData

_ALIKE = 1.1


class Extent(NamedTuple):
    """How much one run did."""

    wall_ms: float
    steps: int
    samples: int | None

    def units(self, basis: str) -> int:
        return {"step": self.steps, "sample": self.samples}.get(basis) or 1


def extent_of(profile: ProfileData) -> Extent:
    samples = main_steps(profile.steps)["samples"]
    is_known = samples.notna().all() and samples.sum() > 0
    return Extent(profile.wall_ms, len(samples), int(samples.sum()) if is_known else None)


def basis_of(a: ProfileData, b: ProfileData) -> tuple[str, str | None]:
    """`step`, `sample`, `run` or `library`, and the reason if that needs one."""
    if "log" in (a.source, b.source):
        return "library", "A log has no steps, so these are totals: compare runs of equal length."
    old, new = extent_of(a), extent_of(b)
    if not (old.steps and new.steps):
        only_one = "Only one of the two has steps, so these are whole runs."
        return "run", only_one if old.steps or new.steps else None
    if old.samples and new.samples:
        sizes = old.samples / old.steps, new.samples / new.steps
        usual = [main_steps(profile.steps)["samples"].median() for profile in (a, b)]
        # A short last batch does not make the steps different.
        if _near(*sizes, within=_ALIKE if usual[0] == usual[1] else 1.01):
            return "step", None
        unlike = f"A step takes {count(sizes[0])} samples in one and {count(sizes[1])} in the other"
        if old.samples == new.samples:
            return "run", f"{unlike}, so these are whole runs, of the same number of samples."
        return "sample", f"{unlike}, so times are per sample."
    if difference := _difference(a, b, old, new):
        return "run", (
            f"The samples in a step are unknown and {difference}, so these are whole runs: "
            "compare runs over the same data."
        )
    return "step", None


def _near(a: float, b: float, within: float = _ALIKE) -> bool:
    return a <= b * within and b <= a * within


def _difference(a: ProfileData, b: ProfileData, old: Extent, new: Extent) -> str | None:
    """What shows, without a count of samples, that the steps may not be alike."""
    before, after = _forward_calls(a) / old.steps, _forward_calls(b) / new.steps
    names = before.index.unique("name").intersection(after.index.unique("name"))
    if len(names):
        before, after = (calls[calls.index.isin(names, "name")] for calls in (before, after))
        shared = before.index.intersection(after.index)
        if any(calls[shared].sum() <= calls.sum() / 2 for calls in (before, after)):
            return "the shapes differ"
        if old.steps != new.steps and not _near((after[shared] / before[shared]).median(), 1, 1.25):
            return "a step makes another number of calls"
        return None
    # With no shapes, the only sign of a larger batch is that there are fewer and longer steps.
    times = [float(main_steps(profile.steps)["total_ms"].median()) for profile in (a, b)]
    if not _near(*times) and (times[1] - times[0]) * (new.steps - old.steps) < 0:
        return "one run has fewer and longer steps"
    return None


def _forward_calls(profile: ProfileData) -> "pd.Series[float]":
    ops = profile.ops
    has_tensors = ops["shapes"].str.contains(r"\d", na=False) & (ops["calls"] > 0)
    ops = ops[has_tensors & (ops["kind"] == "op") & ops["phase"].isin(["forward", "loss"])]
    return ops.groupby(["name", "shapes"])["calls"].sum().astype(float)
