import itertools
import random

import pytest

from dlprof_jupyter.errors import ArgumentError
from dlprof_jupyter.trials.progress import Deadline, checked_budget
from dlprof_jupyter.trials.timing import duel


def noisy(ms, rng, drift):
    def timer():
        stall = 3 if rng.random() < 0.05 else 1
        return ms * stall * rng.lognormvariate(0, 0.05) * next(drift)

    return timer


def race(a_ms, b_ms, seed, **options):
    rng, drift = random.Random(seed), (1.002**n for n in itertools.count())
    return duel(noisy(a_ms, rng, drift), noisy(b_ms, rng, drift), Deadline(60), **options)


def test_equal_candidates_seldom_get_a_verdict():
    results = [race(10, 10, seed) for seed in range(400)]
    assert sum(one.wins or one.loses for one in results) <= 20


def test_a_real_gain_is_found_and_the_interval_holds_it():
    assert sum(race(12, 10, seed).wins for seed in range(100)) >= 98
    precise = [race(12, 10, seed, precision=0.03) for seed in range(200)]
    assert sum(one.low <= 1.2 <= one.high for one in precise) >= 175


def test_a_spent_budget_still_gives_three_rounds():
    assert duel(lambda: 2.0, lambda: 1.0, Deadline(0)).rounds == 3


@pytest.mark.parametrize("budget", [0, -1, "9", True, None, float("nan"), float("inf")])
def test_bad_budgets(budget):
    with pytest.raises(ArgumentError, match="budget"):
        checked_budget(budget)
