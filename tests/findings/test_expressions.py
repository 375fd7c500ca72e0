"""How a later cell can reach the models, optimizers and loaders that a recording saw."""

import pytest

import dlprof_jupyter as dl

CELL = """
import types, torch

def made():
    net = torch.nn.Linear(2, 1)
    return net, torch.optim.SGD(net.parameters()), torch.utils.data.DataLoader(torch.ones(2, 2))

def train(net, sgd, batches):
    for batch in batches:
        net(batch).sum().backward()
        sgd.step()

class Touchy:
    def __getattribute__(self, name):
        touched.append(name)

touched, touchy = [], Touchy()
"""


def expressions_after(code):
    variables = {"__name__": "__main__"}
    exec(CELL, variables)
    with dl.record() as recording:
        exec(code, variables)
    assert not variables["touched"]
    setup = recording.profile.stats.setup
    optimizers = [one.expression for one in setup.optimizers if one.expression]
    return [*setup.models.values(), *optimizers, *setup.loaders[0].expressions]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("a, b, c = made(); train(a, b, c)", ["a", "b", "c"]),
        ("run = made(); train(*run)", ["run[0]", "run[1]", "run[2]"]),
        ("d = dict(zip('xyz', made())); train(*d.values())", ["d['x']", "d['y']", "d['z']"]),
        ("s = types.SimpleNamespace(x=made()); train(*s.x)", ["s.x[0]", "s.x[1]", "s.x[2]"]),
        ("net = sgd = batches = 'not these'; train(*made())", []),
        ("a, b, c = made(); train(a, b, c); kept = a; a, b, c = made()", ["kept"]),
        ("_ = made(); Out = {1: _}; train(*_)", []),
        (
            "_ = made(); big = torch.nn.Sequential(_[0]); big.sgd = _[1]; train(*_)",
            ["big.get_submodule('0')"],
        ),
    ],
)
def test_only_what_a_cell_can_reach_has_an_expression(code, expected):
    assert expressions_after(code) == expected
