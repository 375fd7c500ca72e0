import copy
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from dlprof_jupyter.optimization.engines.model_state import ModelState

SCALE = FACTOR = 2.0
OPTIONS = SimpleNamespace(shift=0.0)
HERE = sys.modules[__name__]


def scaled(values):
    return values * SCALE + OPTIONS.shift


class Helper:
    def __mul__(self, values):
        return values * FACTOR


class Model(nn.Module):
    power = warmth = 1

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.dropout = nn.Linear(4, 4), nn.Linear(4, 4), nn.Dropout()
        self.steps, self.table, self.plain = [1, 2], np.ones(3), torch.ones(4)
        self.prior, self.inner = torch.distributions.Normal(torch.zeros(4), 1), nn.ReLU()
        self.register_buffer("mean", torch.zeros(4), persistent=False)

    def forward(self, values):
        return scaled(self.finish(self.first(values)))

    def finish(self, values):
        return Helper() * values**self.power * getattr(self, "warmth", 1) + self.prior.loc

    def unrelated(self):
        return UNREAD  # noqa: F821


def swap_weights(model, _):
    first, second = model.first.weight, model.second.weight
    first.data, second.data = second.data, first.data


CHANGES = {
    "in place": lambda model, _: model.first.weight.data.mul_(2),
    "through numpy": lambda model, _: model.first.bias.detach().numpy().fill(1),
    "swapped": swap_weights,
    "transposed": lambda model, _: setattr(model.first.weight, "data", model.first.weight.data.T),
    "new parameter": lambda model, _: setattr(model.first, "bias", nn.Parameter(torch.ones(4))),
    "converted": lambda model, _: model.double(),
    "buffer": lambda model, _: model.mean.add_(1),
    "plain tensor": lambda model, _: model.plain.add_(1),
    "layer": lambda model, _: setattr(model, "second", nn.Identity()),
    "one layer trains": lambda model, _: model.dropout.train(),
    "setting": lambda model, _: setattr(model.dropout, "p", 0.1),
    "list": lambda model, _: model.steps.append(3),
    "array": lambda model, _: model.table.fill(2),
    "own forward": lambda model, _: setattr(model.first, "forward", torch.relu),
    "hook": lambda model, _: model.first.register_forward_pre_hook(lambda *_: None),
    "global": lambda _, patch: patch.setattr(HERE, "SCALE", 3.0),
    "global's attribute": lambda _, patch: patch.setattr(OPTIONS, "shift", 1.0),
    "function": lambda _, patch: patch.setattr(HERE, "scaled", lambda values: values),
    "method": lambda _, patch: patch.setattr(Model, "finish", lambda _, values: values),
    "class attribute": lambda _, patch: patch.setattr(Model, "power", 2),
    "read by getattr": lambda _, patch: patch.setattr(Model, "warmth", 2),
    "read by an operator": lambda _, patch: patch.setattr(HERE, "FACTOR", 3.0),
    "distribution": lambda model, _: model.prior.loc.add_(1),
    "torch's function": lambda _, patch: patch.setattr(nn.functional, "relu", lambda *_, **__: 0),
    "torch's class": lambda _, patch: patch.setattr(nn.Linear, "forward", lambda _, rows: rows),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed(name, monkeypatch):
    state = ModelState(model := Model().eval())
    assert state.holds() and state.holds()
    CHANGES[name](model, monkeypatch)
    assert not state.holds()
    assert name == "hook" or ModelState(model).digest != state.digest


def test_what_changes_no_result_is_no_change(monkeypatch):
    state = ModelState(model := Model().eval())
    model.train().eval()
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    model.first.register_forward_hook(lambda *_: None).remove()
    model.first.requires_grad_(False)
    monkeypatch.setattr(HERE, "UNREAD", 1, raising=False)
    assert state.holds()


def test_it_holds_again_once_the_weights_are_back():
    state = ModelState(model := Model().eval())
    kept = copy.deepcopy(model.state_dict())
    model.first.weight.data.zero_()
    assert not state.holds()
    model.load_state_dict(kept)
    assert state.holds()


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("change", ["written", "replaced", "shrunk"])
def test_a_buffer_that_shares_its_memory_is_watched_too(size, change):
    model, whole = Model().eval(), torch.zeros(size + 1)
    model.register_buffer("part", whole[1:])
    state = ModelState(model)
    whole[0] = 1
    assert state.holds() and state.holds()
    if change == "written":
        whole.numpy()[-1] = 1
    else:
        model.part.data = torch.ones(size) if change == "replaced" else model.part[:-1]
    assert not state.holds()


def test_a_second_watcher_does_not_blind_the_first():
    state = ModelState(model := Model().eval())
    assert state.holds()
    model.first.weight.data.zero_()
    assert ModelState(model).holds() and not state.holds()


def test_copies_have_the_same_digest():
    model = Model().eval()
    assert ModelState(model).digest == ModelState(pickle.loads(pickle.dumps(model))).digest
