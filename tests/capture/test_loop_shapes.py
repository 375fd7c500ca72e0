"""Loops of many shapes, whose times are planted on a fake clock."""

import random

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dlprof_jupyter as dl


class Loop:
    """Notes the time and the samples of each training step that it makes."""

    def __init__(self, clock, seed):
        self.clock, self.random = clock, random.Random(seed)
        self.steps, self.evaluations = [], 0
        self.model, self.other = self.new_model(), self.new_model()
        self.optimizer, self.second = sgd(self.model), sgd(self.other)
        self.size = self.random.randint(2, 6)

    def new_model(self):
        model = nn.Linear(4, 4)
        model.register_forward_hook(lambda *_: self.clock.spend(self.random.randint(1, 9) / 8))
        return model

    def batch(self):
        return torch.ones(self.size, 4)

    def run(self, step, times=1):
        for _ in range(times):
            started, self.samples = self.clock.ns, self.size
            step(self, len(self.steps))
            self.steps.append(((self.clock.ns - started) / 1e6, self.samples))

    def validate(self, how, batches):
        self.evaluations += batches
        self.model.train(how in ("no_grad", "loader with autograd"))
        data = torch.ones(3 * batches, 4)
        with torch.set_grad_enabled("autograd" in how):
            for batch in DataLoader(data, 3) if "loader" in how else data.split(3):
                self.model(batch)
        self.model.train()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-4)


def plain(loop, _):
    loop.optimizer.zero_grad()
    loop.model(loop.batch()).sum().backward()
    loop.optimizer.step()


def target_from_the_model(loop, n):
    with torch.no_grad():
        loop.model(loop.batch())
    plain(loop, n)


def acting_and_two_targets(loop, n):
    with torch.inference_mode():
        loop.model(torch.ones(4))
        loop.model(loop.batch())
        loop.other(loop.batch())
    plain(loop, n)


def pseudo_labels_in_eval_mode(loop, n):
    loop.model.eval()
    with torch.no_grad():
        loop.model(loop.batch())
    loop.model.train()
    plain(loop, n)


def target_after_the_forward_pass(loop, _):
    values = loop.model(loop.batch())
    with torch.no_grad():
        target = loop.model(loop.batch())
    (values - target).sum().backward()
    loop.optimizer.step()


def pass_after_the_update(loop, n):
    plain(loop, n)
    with torch.no_grad():
        loop.model(loop.batch())


def teacher_now_and_then(loop, n):
    batch = loop.batch()
    if n % 3 == 2:
        with torch.no_grad():
            loop.other(batch)
    loop.model(batch).sum().backward()
    loop.optimizer.step()


def accumulation_with_a_teacher(loop, _):
    loop.samples *= 3
    for _ in range(3):
        with torch.no_grad():
            loop.other(loop.batch())
        loop.model(loop.batch()).sum().backward()
    loop.optimizer.step()


def two_views(loop, _):
    (loop.model(loop.batch()) - loop.model(loop.batch())).sum().backward()
    loop.optimizer.step()


def unrolled_cell(loop, _):
    state, loop.samples = loop.batch(), pd.NA
    for _ in range(loop.random.randint(4, 8)):
        state = loop.model(state)
    state.sum().backward()
    loop.optimizer.step()


def gan(loop, _):
    loop.other(loop.batch()).sum().backward()
    fake = loop.model(loop.batch())
    loop.other(fake.detach()).sum().backward()
    loop.second.step()
    loop.other(fake).sum().backward()
    loop.optimizer.step()


def gan_with_new_optimizers(loop, n):
    loop.optimizer, loop.second = sgd(loop.model), sgd(loop.other)
    gan(loop, n)


def delayed_actor(loop, n):
    target_from_the_model(loop, n)
    if n % 2:
        loop.other(loop.batch()).sum().backward()
        loop.second.step()


def rare_optimizer_first(loop, n):
    if n % 4 == 0:
        loop.other(loop.batch()).sum().backward()
        loop.second.step()
    plain(loop, n)


def rare_optimizer_on_shared_gradients(loop, n):
    loop.other(loop.model(loop.batch())).sum().backward()
    if n % 3 == 1:
        loop.second.step()
    loop.optimizer.step()


def new_optimizer(loop, n):
    loop.optimizer = sgd(loop.model)
    plain(loop, n)


def new_model(loop, n):
    if n % loop.size == 0 or loop.size == 2:
        loop.model = loop.new_model()
        loop.optimizer = sgd(loop.model)
    plain(loop, n)


def closure(loop, _):
    def evaluate():
        for _ in range(2):
            loop.model(batch).sum().backward()

    batch = loop.batch()
    loop.optimizer.step(evaluate)


def no_optimizer(loop, _):
    with torch.no_grad():
        loop.other(loop.batch())
    loop.model(loop.batch()).sum().backward()


SHAPES = [
    plain,
    target_from_the_model,
    acting_and_two_targets,
    pseudo_labels_in_eval_mode,
    target_after_the_forward_pass,
    pass_after_the_update,
    teacher_now_and_then,
    accumulation_with_a_teacher,
    two_views,
    unrolled_cell,
    gan,
    gan_with_new_optimizers,
    delayed_actor,
    rare_optimizer_first,
    rare_optimizer_on_shared_gradients,
    new_optimizer,
    new_model,
    closure,
    no_optimizer,
]


def check(loop, profile):
    steps = profile.steps
    train = steps[steps["kind"] == "train"]
    times, samples = zip(*loop.steps, strict=True)
    assert list(train["total_ms"]) == pytest.approx(times, abs=0.01)
    assert train["samples"].tolist() == list(samples)
    assert steps["samples"][steps["kind"] == "inference"].tolist() == [3] * loop.evaluations


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_steps_have_their_planted_times(fake_clock, shape):
    loop = Loop(fake_clock, shape.__name__)
    validations = [None, "no_grad", "eval", "loader", "loader with autograd"]
    with dl.record() as r:
        for validation in loop.random.sample(validations, len(validations)):
            loop.run(shape, loop.random.randint(4, 6))
            if validation:
                loop.validate(validation, loop.random.randint(2, 4))
    check(loop, r.profile)


@pytest.mark.parametrize("validation", ["eval", "loader"])
def test_validation_after_every_step_is_not_part_of_it(fake_clock, validation):
    loop = Loop(fake_clock, 0)
    with dl.record() as r:
        for _ in range(5):
            loop.run(plain)
            loop.validate(validation, 1)
    check(loop, r.profile)


def test_generation_of_varying_length_before_every_update(fake_clock):
    def step(loop, n):
        with torch.no_grad():
            for _ in range(3 + n * 5 % 7):
                loop.model(loop.batch())
        plain(loop, n)

    loop = Loop(fake_clock, 0)
    with dl.record() as r:
        loop.run(step, 8)
    check(loop, r.profile)


def test_validation_between_two_micro_batches(fake_clock):
    loop = Loop(fake_clock, 0)
    with dl.record() as r:
        for number in range(8):
            loop.model(loop.batch()).sum().backward()
            if number % 2:
                loop.optimizer.step()
            elif number == 4:
                loop.validate("eval", 3)
    steps = r.profile.steps
    assert steps["samples"].tolist() == [2 * loop.size] * 3 + [3] * 3 + [2 * loop.size]
    assert steps["total_ms"].sum() == pytest.approx(r.profile.wall_ms, abs=0.01)


class Tagger(nn.Module):
    def __init__(self, transposes):
        super().__init__()
        self.embedding, self.rnn, self.transposes = nn.Embedding(9, 4), nn.GRU(4, 4), transposes

    def forward(self, batch):
        tokens = batch["tokens"]
        return self.rnn(self.embedding(tokens.t() if self.transposes else tokens))


@pytest.mark.parametrize(
    ("model", "batch", "samples"),
    [
        (nn.Linear(4, 4), torch.ones(4), 1),
        (nn.Conv2d(3, 2, 1), torch.ones(3, 5, 5), 1),
        (nn.Conv2d(3, 2, 1), torch.ones(7, 3, 5, 5), 7),
        (nn.LSTM(4, 4), torch.ones(7, 2, 4), 2),
        (nn.LSTM(4, 4, batch_first=True), torch.ones(7, 2, 4), 7),
        (nn.LSTM(4, 4), nn.utils.rnn.pack_sequence([torch.ones(5, 4), torch.ones(3, 4)]), 2),
        (Tagger(False), {"tokens": torch.ones(7, 2, dtype=torch.long)}, 2),
        (Tagger(True), {"tokens": torch.ones(2, 7, dtype=torch.long)}, 2),
        (nn.Identity(), "no tensor", pd.NA),
    ],
)
def test_samples_of_an_input(model, batch, samples):
    with dl.record() as r, torch.no_grad():
        model(batch)
        model(batch)
    assert r.profile.steps["samples"].tolist() == [samples] * 2


@pytest.mark.slow
def test_marked_steps_add_up_their_samples(fake_clock):
    loop = Loop(fake_clock, 0)
    with dl.record() as r:
        for times in (1, 3):
            loop.run(target_from_the_model, times)
            r.step()
    assert r.profile.steps["samples"].tolist() == [loop.size, 3 * loop.size]
