import time

import pytest
import torch
from torch import nn

import dlprof_jupyter as dl

BATCH = torch.ones(2, 4)


def learner():
    model = nn.Linear(4, 4)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def kinds(recording):
    return list(recording.profile.steps["kind"])


def test_training_then_evaluation():
    model, optimizer = learner()
    with dl.record() as r:
        for _ in range(2):
            for _ in range(3):
                model(BATCH).sum().backward()
                optimizer.step()
            with torch.no_grad():
                for _ in range(2):
                    model(BATCH)
    assert kinds(r) == (["train"] * 3 + ["inference"] * 2) * 2
    assert list(r.profile.steps.query("warmup")["step"]) == [0, 3]
    assert r.profile.steps["recorded"].all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_calls_of_the_outermost_modules(mode):
    encoder, activation, decoder = nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)
    with dl.record() as r, mode():
        for _ in range(5):
            activation(decoder(activation(encoder(BATCH))))
    assert kinds(r) == ["inference"] * 5


def test_micro_batches_make_one_step():
    model, optimizer = learner()
    with dl.record() as r:
        for index, batch in enumerate(torch.utils.data.DataLoader(torch.ones(12, 4)), 1):
            model(batch).sum().backward()
            if index % 4 == 0:
                optimizer.step()
    assert kinds(r) == ["train"] * 3


def test_two_optimizers_make_one_step():
    (generator, first), (critic, second) = learner(), learner()
    with dl.record() as r:
        for _ in range(4):
            (critic(BATCH) - critic(generator(BATCH).detach())).sum().backward()
            second.step()
            critic(generator(BATCH)).sum().backward()
            first.step()
    assert kinds(r) == ["train"] * 4


def test_marks_replace_detection():
    model, optimizer = learner()
    with dl.record() as r:
        for pause in (0.01, 0.06):
            for _ in range(3):
                model(BATCH).sum().backward()
                optimizer.step()
            time.sleep(pause)
            r.step()
    assert kinds(r) == ["manual"] * 2
    assert (r.profile.steps["total_ms"] >= [10, 60]).all()
    assert r.profile.steps["total_ms"].sum() <= r.profile.wall_ms


def test_code_without_steps_has_none():
    with dl.record() as r:
        BATCH.exp()
    assert r.profile.steps.empty
    assert r.profile.stats.step_p50_ms is None
