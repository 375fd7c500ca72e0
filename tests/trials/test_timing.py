import itertools
import random
import sys
import time
from functools import partial

import pytest

from dlprof_jupyter.base.errors import ArgumentError, TrialError
from dlprof_jupyter.base.progress import Deadline, checked_budget
from dlprof_jupyter.trials.slicing import SlicedPair, _own_seconds
from dlprof_jupyter.trials.timing import in_turns, race, sample, speedup_between, speedup_of
from dlprof_jupyter.trials.worker import Worker


def noisy(ms, rng, drift):
    def timer():
        stall = 3 if rng.random() < 0.05 else 1
        return ms * stall * rng.lognormvariate(0, 0.05) * next(drift)

    return timer


def noisy_race(a_ms, b_ms, seed, **options):
    rng, drift = random.Random(seed), (1.002**n for n in itertools.count())
    return race(in_turns(noisy(a_ms, rng, drift), noisy(b_ms, rng, drift)), Deadline(60), **options)


def test_equal_candidates_seldom_get_a_verdict():
    results = [noisy_race(10, 10, seed) for seed in range(400)]
    assert sum(one.wins or one.loses for one in results) <= 20


def test_a_real_gain_is_found_and_the_interval_holds_it():
    assert sum(noisy_race(12, 10, seed).wins for seed in range(100)) >= 98
    precise = [noisy_race(12, 10, seed, precision=0.03) for seed in range(200)]
    assert sum(one.low <= 1.2 <= one.high for one in precise) >= 175


def test_a_spent_budget_still_gives_three_rounds():
    assert race(lambda: (2.0, 1.0), Deadline(0)).rounds == 3


@pytest.mark.parametrize(("ms", "wins"), [(10.1, False), (10.3, True)])
def test_a_clear_gain_must_also_be_worth_having(ms, wins):
    assert speedup_of([(ms, 10)] * 5).wins == speedup_between([ms] * 5, [10] * 5).wins == wins


def test_unpaired_times_get_an_interval_that_holds_the_truth():
    rng = random.Random(0)

    def five(ms):
        return [ms * rng.lognormvariate(0, 0.1) for _ in range(5)]

    results = [speedup_between(five(12), five(10)) for _ in range(400)]
    assert sum(one.low <= 1.2 <= one.high for one in results) >= 380


@pytest.mark.parametrize(
    ("limits", "calls"),
    [({}, 4), ({"fewest": 6}, 6), ({"most": 2}, 2), ({"fewest": 3, "most": 1}, 3)],
)
def test_sampling_ends_by_time_within_its_limits(limits, calls):
    now = [0.0]

    def run():
        now[0] += 0.25

    assert sample(run, 1, clock=lambda: now[0], **limits) == [250] * calls


@pytest.mark.parametrize("budget", [0, -1, "9", True, None, float("nan"), float("inf")])
def test_bad_budgets(budget):
    with pytest.raises(ArgumentError, match="budget"):
        checked_budget(budget)


def test_a_step_in_slices_is_charged_only_for_its_own_turns():
    assert list(_own_seconds([(0, 1), (2, 3), (4, 5), (6, 7)], [0.5, 4.25])) == [0.5, 2.25]


@pytest.mark.skipif(sys.platform != "linux", reason="slices need Linux")
@pytest.mark.slow
def test_two_workers_take_turns_and_survive_an_error():
    with Worker() as first, Worker() as second:
        work = partial(sum, range(10**7))
        pair = SlicedPair((first, work), (second, work), 120)
        started = time.monotonic()
        times = pair()
        assert min(times) > 0 and sum(times) <= 1e3 * (time.monotonic() - started)
        with pytest.raises(TrialError, match="ValueError"):
            SlicedPair((first, partial(int, "x")), (second, work), 120)()
        assert (first.call(abs, -1), second.call(abs, -2)) == (1, 2)
