"""Models on which a remedy, or the check of its results, could go wrong unseen."""

import weakref

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.equivalence import (
    EXACT,
    LOW_PRECISION,
    difference,
    is_finite,
    record_steps,
)
from dlprof_jupyter.optimization.planner import Planner
from dlprof_jupyter.optimization.remedy import NotApplicable
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import survey
from dlprof_jupyter.trials.copying import snapshot_of
from dlprof_jupyter.trials.worker import Worker


def test_a_buffer_may_hold_infinities():
    model, data = nn.Linear(4, 4), torch.randn(4, 4)
    model.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(4))
    record = record_steps(Subject(lambda: (model(data) + model.mask).softmax(-1), model, None))
    assert is_finite(record[0]) and difference(record, record, EXACT) is None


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
        return record_steps(Subject(lambda: data, nn.Identity(), None))

    assert "seed the step" in difference(recorded(0), recorded(1), EXACT, recorded(2))


class Wrapper(torch.optim.Optimizer):
    """As Accelerate's: it skips the base's set-up, and pickles all that it holds."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups
        self.link, self.gone = weakref.ref(optimizer), weakref.ref(set())

    def __getstate__(self):
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)


def test_a_frameworks_optimizer_is_copied_and_its_inner_one_is_changed():
    model = nn.Linear(2, 2)
    wrapper = Wrapper(torch.optim.Adam(model.parameters()))
    with snapshot_of(int, wrapper) as snapshot:
        _, copy = snapshot.restore()
    assert copy.link() is copy.optimizer is not wrapper.optimizer and copy.gone() is None
    dl.apply_remedies(int, model, wrapper, fused_optimizer="fused")
    model(torch.ones(2)).sum().backward()
    with torch.profiler.profile() as profiler:
        wrapper.optimizer.step()
    assert "aten::_fused_adam_" in {event.name for event in profiler.events()}


def test_a_module_with_weight_norm_is_copied():
    model, data = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), torch.ones(3)
    with snapshot_of(lambda: model(data), model) as snapshot:
        step, copy = snapshot.restore()
    step().sum().backward()
    assert torch.equal(step(), model(data))
    assert all(one.grad is not None for one in copy.parameters())
    assert all(one.grad is None for one in model.parameters())


def small_bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 50}
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).eval()
    return model, torch.randint(50, (4, 16))


@pytest.mark.slow
def test_a_copied_transformer_still_gives_its_hidden_states():
    model, tokens = small_bert()

    def step():
        return model(tokens, output_hidden_states=True).hidden_states[-1]

    with snapshot_of(step, model, None) as snapshot, Worker() as worker:
        record, *_ = worker.call(Planner(snapshot).nudged_steps, 0)
    assert record["output", "the step"].shape == (4, 16, 48)


@pytest.mark.parametrize(("scale", "passes"), [(1, True), (1.5, False)])
def test_bf16_may_turn_a_gradient_of_zero_into_noise(scale, passes):
    def recorded(scale, **remedies):
        model, tokens = small_bert()
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            # The keys' bias has no effect on attention.
            (scale * model(tokens, labels=tokens).loss).backward()
            optimizer.step()

        dl.apply_remedies(step, model, optimizer, **remedies)
        return record_steps(Subject(step, model, optimizer))

    assert (difference(recorded(1), recorded(scale, bf16=[""]), LOW_PRECISION) is None) == passes
