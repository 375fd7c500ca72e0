"""The claim about a job, from planted times."""

import pytest

from dlprof_jupyter.jobs.estimate import Spans, estimate
from dlprof_jupyter.jobs.scouting import JobSeen
from dlprof_jupyter.optimization.outcomes import Extent

# Ten seconds of pandas, which no remedy helps, and two of set-up on the faster side.
BEFORE, AFTER = [10, *[1] * 20], [12, *[0.25] * 20]


def seen(spans=BEFORE, has_ended=False, share_done=None):
    return JobSeen([], [], spans, 1, has_ended, share_done, 1)


def times(speedup):
    return pytest.approx((speedup.baseline_ms / 1e3, speedup.candidate_ms / 1e3))


def test_a_whole_run_counts_what_comes_before_the_steps():
    speedup, extent = estimate([Spans(BEFORE, AFTER, True)], seen(has_ended=True))
    assert times(speedup) == (30, 17) and extent is Extent.WHOLE and speedup.wins


def test_only_the_steps_are_scaled_to_a_known_length():
    speedup, extent = estimate([Spans(BEFORE, AFTER[:11], False)], seen(share_done=21 / 101))
    assert times(speedup) == (110, 37) and extent is Extent.EXTRAPOLATED


def test_later_steps_weigh_what_they_did_in_the_first_look():
    whole = seen([10, *[1] * 20, *[4] * 20], has_ended=True)
    assert times(estimate([Spans(BEFORE, AFTER, False)], whole)[0]) == (110, 37)


def test_no_length_is_made_up():
    speedup, extent = estimate([Spans(BEFORE, AFTER, False)], seen())
    assert times(speedup) == (20, 5) and extent is Extent.FIRST_STEPS


def test_one_run_of_one_call_proves_nothing():
    one = seen([3, 0.1], has_ended=True)
    assert not estimate([Spans([3, 0.1], [1, 0.1], True)], one)[0].wins
    assert estimate([Spans([3, 0.1], [1, 0.1], True)] * 3, one)[0].wins


def test_set_up_that_the_job_does_not_win_back_is_a_loss():
    slow_start = Spans(BEFORE, [40, *AFTER[1:]], True)
    assert estimate([slow_start], seen(has_ended=True))[0].loses
