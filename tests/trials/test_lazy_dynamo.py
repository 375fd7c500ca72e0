"""Dynamo takes over a second to import, which a worker should pay only if the step needs it."""

import pytest
import torch
from torch import nn

import dlprof_jupyter as dl
from dlprof_jupyter.trials.worker import Worker

pytestmark = pytest.mark.slow

HAS_DYNAMO = "'torch._dynamo' in __import__('sys').modules"


@pytest.fixture
def imports(monkeypatch):
    """Whether Dynamo was in a worker, after each of its answers."""
    seen, result = [], Worker.result

    def checked(worker, *arguments, **keywords):
        value = result(worker, *arguments, **keywords)
        worker.start(eval, HAS_DYNAMO)
        seen.append(result(worker))
        return value

    monkeypatch.setattr(Worker, "result", checked)
    return seen


def plain_step():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval()
    images = torch.randn(2, 3, 64, 64)

    def step():
        with torch.no_grad():
            return model(images)

    return step, model


USES = {
    "graph_width": lambda step, _: dl.graph_width(step),
    "tune": lambda step, _: dl.tune(step, budget=5),
    # The remedies that compile do need it.
    "optimize": lambda step, model: dl.optimize(step, model, only=["fold_norm"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("use", USES)
def test_a_plain_step_brings_no_dynamo_into_a_worker(use, imports):
    USES[use](*plain_step())
    assert imports and not any(imports)


@pytest.mark.slow
def test_the_modules_that_workers_run_do_not_import_it():
    """Projecting and predicting also work out shapes, for which torch itself may import it."""
    modules = [
        "projection.replay.stopwatch",
        "projection.primitives.reissue",
        "projection.ceilings",
        "projection.prediction.tracing",
        "projection.prediction.overheads",
        "distributed.on_ranks",
    ]
    with Worker() as worker:
        for module in modules:
            worker.call(exec, f"import dlprof_jupyter.{module}")
            assert not worker.call(eval, HAS_DYNAMO), module


def test_a_step_that_compiles_as_it_goes_has_the_width_of_its_own_code():
    towers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def step(x):
        return torch.compile(lambda: sum(tower(x) for tower in towers), fullgraph=True)()

    assert dl.graph_width(step, torch.ones(1, 4)) == 3
