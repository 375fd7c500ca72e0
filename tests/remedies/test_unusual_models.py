"""Models on which a remedy, or the check of its results, could go wrong unseen."""

import numpy as np
import pytest
import torch
from torch import nn

import dlprof_jupyter as dl
from dlprof_jupyter.tuning.remedies.catalogue import REMEDIES
from dlprof_jupyter.tuning.remedies.equivalence import EXACT, difference, is_finite, record_step
from dlprof_jupyter.tuning.remedies.subject import NotApplicable, Subject
from dlprof_jupyter.tuning.remedies.survey import survey


def test_a_buffer_may_hold_infinities():
    model, data = nn.Linear(4, 4), torch.randn(4, 4)
    model.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(4))
    record = record_step(Subject(lambda: (model(data) + model.mask).softmax(-1), model, None))
    assert is_finite(record) and difference(record, record, EXACT) is None


def test_an_optimizer_that_steps_only_now_and_then_keeps_its_gradients():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    rare, frequent = (torch.optim.SGD(layer.parameters(), 0.1) for layer in model)
    subject = Subject(lambda: (model(torch.ones(4)).backward(), frequent.step()), model, frequent)
    with pytest.raises(NotApplicable, match="every gradient"):
        REMEDIES["cut_backward"].plan(subject, survey(subject))
    assert rare.param_groups


def test_a_folded_instance_norm_can_train_again():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8, track_running_stats=True))
    images = torch.randn(2, 3, 8, 8)
    expected = model(images)
    dl.apply_remedies(lambda: model(images), model.eval(), fold_norm=[("0", "1")])
    torch.testing.assert_close(model.train()(images), expected)


def test_noise_of_the_steps_own_does_not_let_any_result_pass():
    def recorded(seed):
        data = np.random.default_rng(seed).normal(size=100)
        return record_step(Subject(lambda: data, nn.Identity(), None))

    assert "seed the step" in difference(recorded(0), recorded(1), EXACT, recorded(2))
