"""From the times of the part of a job that was run, to a claim about the job."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from dlprof_jupyter.jobs.scouting import JobSeen
from dlprof_jupyter.optimization.outcomes import Extent
from dlprof_jupyter.trials.timing import Speedup, speedup_of

FEWEST_PAIRS = 3
_MOST_BLOCKS = 12
# Two processes that run the same job differ by this much, however long they run.
_LEAST_MARGIN = 0.02


class Spans(NamedTuple):
    """One run of each side: the seconds up to the end of each call, and then to the job's end."""

    before: Sequence[float]
    after: Sequence[float]
    has_ended: bool


def estimate(runs: Sequence[Spans], seen: JobSeen) -> tuple[Speedup, Extent]:
    """Several runs must each be whole."""
    if len(runs) >= FEWEST_PAIRS:
        found = speedup_of([(1e3 * sum(run.before), 1e3 * sum(run.after)) for run in runs])
        margin = math.log(found.high / found.ratio)
        return _speedup(found.baseline_ms, found.candidate_ms, margin, len(runs)), Extent.WHOLE
    run, first = runs[-1], seen.warm_from
    pairs = steady_pairs(run, seen)
    margin = _margin(pairs)
    if run.has_ended:
        return _speedup(1e3 * sum(run.before), 1e3 * sum(run.after), margin, 1), Extent.WHOLE
    steady = [1e3 * sum(side) for side in zip(*pairs, strict=True)]
    if (factor := _rest_over_part(seen, len(pairs))) is None:
        return _speedup(steady[0], steady[1], margin, 1), Extent.FIRST_STEPS
    before, after = (
        1e3 * sum(side[:first]) + factor * ms for side, ms in zip(run[:2], steady, strict=True)
    )
    return _speedup(before, after, margin, 1), Extent.EXTRAPOLATED


def steady_pairs(run: Spans, seen: JobSeen) -> list[tuple[float, float]]:
    return list(zip(run.before, run.after, strict=False))[seen.warm_from :]


def _rest_over_part(seen: JobSeen, count: int) -> float | None:
    """The time of all steady spans, over that of the first `count`."""
    steady = seen.spans[seen.warm_from :]
    if seen.has_ended:
        return sum(steady) / sum(steady[:count])
    if seen.share_done:
        return (len(seen.spans) / seen.share_done - seen.warm_from) / count
    return None


def _margin(pairs: list[tuple[float, float]]) -> float:
    """Spans are dealt out at random, so that blocks differ by noise and not by kind of work."""
    if len(pairs) < FEWEST_PAIRS:
        return 600
    dealt, count = random.Random(0).sample(pairs, len(pairs)), min(_MOST_BLOCKS, len(pairs))
    blocks = (dealt[place::count] for place in range(count))
    found = speedup_of([(sum(a for a, _ in one), sum(b for _, b in one)) for one in blocks])
    return math.log(found.high / found.ratio)


def _speedup(before_ms: float, after_ms: float, margin: float, rounds: int) -> Speedup:
    ratio, spread = before_ms / after_ms, math.exp(math.hypot(margin, _LEAST_MARGIN))
    return Speedup(ratio, ratio / spread, ratio * spread, before_ms, after_ms, rounds)
