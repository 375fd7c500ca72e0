"""The allowance for a step's own noise."""

import torch

from dlprof_jupyter.optimization.equivalence import EXACT, difference_beyond_noise
from dlprof_jupyter.trials.sketches import sketch_of


def steps(second_loss):
    return [{("output", "loss"): sketch_of(torch.tensor(one), 8)} for one in (7.0, second_loss)]


def test_a_nudge_that_happens_to_leave_the_loss_alone_does_not_decide():
    def judged(loss, *nudged_losses):
        runs = map(steps, nudged_losses)
        return difference_beyond_noise(steps(6.0), steps(loss), EXACT, runs), len(list(runs))

    assert judged(6.001, 6.0) == (None, 1)
    assert "in step 2" in judged(6.02, 6.0001)[0]
    assert judged(6.02, 6.0001, 5.99, 6.0) == (None, 1)
    assert "differs by 0.05" in judged(6.3, 6.0001, 5.99, 6.01)[0]
