"""The one A/B timer: warmed up, interleaved, and with an interval that survives stopping early."""

import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

from scipy.special import stdtrit

from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.machine.affinity import running_on

Timer = Callable[[], float]
"""Runs one block of steps, and returns milliseconds per step (or any cost: lower is better)."""
Round = Callable[[], tuple[float, float]]
"""Times the baseline and the candidate once each."""

# The rounds after which a race may stop. Each look gets an equal share of the risk.
_LOOKS = (4, 6, 9, 14, 20, 30, 45)
_RISK = 0.05
_FEWEST_ROUNDS = 3
# Two copies of one step differ by about this much, through where their memory happens to lie.
_LEAST_GAIN = 1.02
CLEAR_LOSS, _FAR_AHEAD = 0.85, 1.08


@dataclass(frozen=True)
class Speedup:
    """The baseline's time over the candidate's, with a 95% interval."""

    ratio: float
    low: float
    high: float
    baseline_ms: float
    candidate_ms: float
    rounds: int

    @property
    def wins(self) -> bool:
        """The one rule by which anything replaces what is in force."""
        return self.low > 1 and self.ratio >= _LEAST_GAIN

    @property
    def loses(self) -> bool:
        return self.high < 1

    def __str__(self) -> str:
        figures = f"{self.ratio:.2f}× ({self.low:.2f} to {self.high:.2f})"
        return figures if self.wins or self.loses else f"no clear difference: {figures}"


def in_turns(baseline: Timer, candidate: Timer) -> Round:
    """Each goes first in every other round."""
    rounds = count()

    def one_round() -> tuple[float, float]:
        if next(rounds) % 2:
            second = candidate()
            return baseline(), second
        return baseline(), candidate()

    return one_round


def race(
    one_round: Round,
    deadline: Deadline,
    *,
    precision: float | None = None,
    risk: float = _RISK,
    drops_losers: bool = False,
    overtime: Deadline | None = None,
) -> Speedup:
    """Runs rounds until the candidate wins or cannot, the two are within 1%, or time is up.

    With `precision` (0.03 for 3%), go on until the interval is that narrow on each side instead.
    Three rounds are always run, unless `drops_losers` and the candidate clearly loses the first
    two. One that leads by far when time is up, but not yet clearly, may go on until `overtime`.
    Divide `risk` by the number of races that could give a winner.
    """
    pairs: list[tuple[float, float]] = []
    while True:
        pairs.append(one_round())
        if drops_losers and len(pairs) == 2 and all(a / b < CLEAR_LOSS for a, b in pairs):
            return speedup_of(pairs, risk)
        has_time = deadline.left or (overtime and overtime.left and _leads_by_far(pairs))
        is_last = len(pairs) == _LOOKS[-1] or (len(pairs) >= _FEWEST_ROUNDS and not has_time)
        if is_last or len(pairs) in _LOOKS:
            # A stop for precision or time does not depend on who leads, so it costs no risk.
            result = speedup_of(pairs, risk if precision else risk / len(_LOOKS))
            is_narrow = result.high / result.ratio <= 1 + (precision or 0.01)
            is_decided = result.wins or result.high < _LEAST_GAIN
            if is_last or is_narrow or (is_decided and not precision):
                return result


def _leads_by_far(pairs: Sequence[tuple[float, float]]) -> bool:
    return statistics.median(a / b for a, b in pairs) > _FAR_AHEAD


def speedup_of(pairs: Sequence[tuple[float, float]], risk: float = _RISK) -> Speedup:
    """From (baseline, candidate) times taken side by side."""
    centre, margin = trimmed_mean([math.log(a / b) for a, b in pairs], risk)
    baseline_ms = statistics.median(a for a, _ in pairs)
    ratio, low, high = _interval(centre, margin)
    return Speedup(ratio, low, high, baseline_ms, baseline_ms / ratio, len(pairs))


def speedup_between(baseline: Sequence[float], candidate: Sequence[float]) -> Speedup:
    """From times that could not be taken side by side."""
    (before, one), (after, other) = (
        trimmed_mean([*map(math.log, ms)]) for ms in (baseline, candidate)
    )
    ratio, low, high = _interval(before - after, math.hypot(one, other))
    return Speedup(ratio, low, high, math.exp(before), math.exp(after), len(candidate))


def typical(times: Sequence[float]) -> tuple[float, float, float]:
    """The time and its 95% interval, which is unknown until there are three."""
    centre, margin = trimmed_mean([*map(math.log, times)])
    return _interval(centre, margin if len(times) > 2 else math.nan)


def _interval(centre: float, margin: float) -> tuple[float, float, float]:
    """From logarithms."""
    margin = min(margin, 600)
    return math.exp(centre), math.exp(centre - margin), math.exp(centre + margin)


def trimmed_mean(values: Sequence[float], risk: float = _RISK) -> tuple[float, float]:
    """The 20% trimmed mean and its margin (Tukey and McLaughlin): a stall moves neither."""
    ordered, total = sorted(values), len(values)
    cut = total // 5
    middle = ordered[cut : total - cut]
    if len(middle) < 2:
        return middle[0], math.inf
    winsorised = [middle[0]] * cut + middle + [middle[-1]] * cut
    variance = statistics.variance(winsorised) * (total - 1) / (len(middle) * (len(middle) - 1))
    quantile = float(stdtrit(len(middle) - 1, 1 - risk / 2))
    return statistics.fmean(middle), quantile * math.sqrt(variance)


def sample(
    run: Callable[[], object],
    seconds: float = 0,
    *,
    fewest: int = 1,
    most: float = math.inf,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Milliseconds of each call, calling for about `seconds`."""
    times: list[float] = []
    started = now = clock()
    while len(times) < fewest or (now - started < seconds and len(times) < most):
        before = clock()
        run()
        now = clock()
        times.append(1e3 * (now - before))
    return times


def least_ms_in_turns(runs: Sequence[Callable[[], object]], seconds: float = 1) -> list[float]:
    """A quick look at rivals in one process, after a first call of each."""
    for run in runs:
        run()
    least, deadline = [math.inf] * len(runs), Deadline(seconds)
    for turn in count():
        if turn >= 2 and not deadline.left:
            break
        least = [min(ms, *sample(run, seconds / 20)) for ms, run in zip(least, runs, strict=True)]
    return least


def block_ms(step: Callable[[], object], seconds: float = 0.1) -> float:
    """One block for a `Timer`. Short steps drop their first fifth, which finds the caches cold."""
    move_to_first_core()
    times = sample(step, seconds)
    return statistics.fmean(times[len(times) // 5 :])


def move_to_first_core() -> None:
    """Threads stay where they are, and cores differ in speed, so rivals must start on one."""
    if hasattr(os, "sched_setaffinity"):
        # This thread's own mask: one that OpenMP has bound stays in its place.
        with running_on([min(os.sched_getaffinity(0))]):
            pass
