import pytest
import torch

from dlprof_jupyter.machine.topology import Topology
from dlprof_jupyter.scheduler import learner, policy
from dlprof_jupyter.scheduler.policy import Variant
from dlprof_jupyter.scheduler.race import Race
from dlprof_jupyter.scheduler.report import schedules
from dlprof_jupyter.threads import settings as threads
from dlprof_jupyter.threads.settings import scheduler_activity


@pytest.fixture(autouse=True)
def forgets_reports(monkeypatch):
    monkeypatch.setattr(threads.requested, "pools", None)
    yield
    schedules.recent.clear()


class LastPlanWins(Race):
    def __init__(self, plans):
        super().__init__(plans)
        self.winner = plans - 1


@pytest.fixture
def four_cores(monkeypatch):
    """The scheduler sees four cores with siblings, and spreads even the smallest operators."""
    monkeypatch.setattr(learner, "read_topology", lambda: Topology.uniform(4, siblings=2))
    for name in ("IN_PYTHON", "IN_NATIVE_CODE"):
        monkeypatch.setattr(policy, name, policy.Costs(0, 0, 0, 8))
    monkeypatch.setattr(policy, "SAMPLES_PER_COUNT", 1)
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    torch._dynamo.reset()
    scheduler_activity.is_learning()
    yield
    torch.set_num_threads(before)
    torch._dynamo.reset()


@pytest.fixture
def force_plan(four_cores, monkeypatch):
    """No timing decides the plan."""

    def force(variant):
        monkeypatch.setattr(policy, "variants", lambda *_: [variant])
        monkeypatch.setattr(learner, "Race", LastPlanWins)
        monkeypatch.setattr(policy, "FIRST_REMATCH_SECONDS", float("inf"))

    force(Variant(4, 1, False))
    return force


@pytest.fixture(params=["native", "python"])
def executor(request, monkeypatch):
    monkeypatch.setenv("DLPROF_NATIVE", "1" if request.param == "native" else "0")
    return request.param
