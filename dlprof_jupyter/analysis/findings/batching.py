"""How the work is cut into batches: padding, and single samples."""

import numpy as np

from dlprof_jupyter.analysis.findings import batching_code
from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import (
    CONVOLUTIONS,
    PreparedProfile,
    Shape,
    total,
)
from dlprof_jupyter.analysis.step_times import main_steps
from dlprof_jupyter.base.units import count, counted, percent
from dlprof_jupyter.profiles.facts import Feed

# A backward pass costs about two forward ones.
_WITH_BACKWARD = 3
# The rest of a pass does not shrink with its tokens.
_BY_TOKENS = 0.9
_LEAST_AVOIDABLE, _FEWEST_SINGLES = 0.15, 16
# From this many rows on, a product is bound by arithmetic and gains little from more.
_ENOUGH_ROWS, _MANY_ELEMENTS = 64, 1 << 16
_LINEAR = {"aten::mm": 0, "aten::addmm": 1}
"""With the place of the activations among the inputs."""


def padding(run: PreparedProfile) -> Finding | None:
    feeds = [one for one in run.stats.feeds if _avoidable(one) >= _LEAST_AVOIDABLE]
    feed = max(feeds, key=lambda one: _ms_of(run, one) * _avoidable(one), default=None)
    if feed is None or not run.exceeds(ms := _ms_of(run, feed) * _avoidable(feed), 0.1):
        return None
    is_fixed = feed.when_trimmed < (1 - _LEAST_AVOIDABLE) * feed.computed
    trimming = f"Padding only to each batch's longest text would leave {count(feed.when_trimmed)}. "
    return Finding(
        id="padding",
        title="Batch texts of like length together" + (", and pad less" if is_fixed else ""),
        evidence=(
            f"{percent(feed.computed - feed.tokens, feed.computed)} of the {count(feed.computed)} "
            f"tokens that {feed.path} computes are padding. {trimming if is_fixed else ''}"
            f"Sorted by length, the same texts would take {count(feed.when_sorted)}."
        ),
        saving_ms=run.saving(ms, _BY_TOKENS),
        method="nine tenths of the model's time on the tokens that would go",
        code=batching_code.grouping(run, feed, is_fixed),
        module=feed.path,
    )


def batch_size(run: PreparedProfile) -> Finding | None:
    steps = main_steps(run.profile.steps)
    singles = steps[steps["samples"].eq(1).fillna(False) & (steps["kind"] == "inference")]
    if len(singles) < max(_FEWEST_SINGLES, 0.9 * len(steps)):
        return None
    ms = run.phases.get("forward", 0) - _large_work_ms(run)
    if not run.exceeds(ms, 0.25):
        return None
    return Finding(
        id="batch_size",
        title="Run several samples at a time",
        evidence=(
            f"The model is called on a single sample {counted(len(singles), 'time')}. Python, "
            f"small operators and reading weights for a few rows take {run.amount(ms)}, and a "
            "batch would share them."
        ),
        saving_ms=run.saving(ms, 0.5),
        method="half of that time",
        code=batching_code.batching(run),
    )


def _large_work_ms(run: PreparedProfile) -> float:
    """Operators that one sample keeps busy already, and that a batch would not speed up."""
    ops = run.shaped[run.shaped["phase"] == "forward"]
    is_large = [
        _rows(name, inputs) >= _ENOUGH_ROWS if name in _LINEAR else elements >= _MANY_ELEMENTS
        for name, inputs, elements in ops[["name", "inputs", "elements"]].itertuples(index=False)
    ]
    return total(ops[np.array(is_large, bool) | ops["name"].isin(CONVOLUTIONS)], "self_ms")


def _rows(name: str, inputs: tuple[Shape, ...]) -> int:
    matrices = inputs[_LINEAR[name] :]
    return matrices[0][0] if matrices and matrices[0] else 0


def _avoidable(feed: Feed) -> float:
    return 1 - feed.when_sorted / feed.computed if feed.computed else 0


def _ms_of(run: PreparedProfile, feed: Feed) -> float:
    """Its part of its model's time, going by tokens."""

    def work(one: Feed) -> int:
        return one.computed * (_WITH_BACKWARD if one.with_grad and run.trains else 1)

    model = run.profile.modules[run.profile.modules["path"] == feed.path]
    whole = sum(work(one) for one in run.stats.feeds if one.path == feed.path)
    return (total(model, "forward_ms") + total(model, "backward_ms")) * work(feed) / whole
