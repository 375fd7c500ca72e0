import itertools
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.profiler import record_function

import dlprof_jupyter as dl
from dlprof_jupyter.analysis.events import Signature
from dlprof_jupyter.capture import clock, sampler
from dlprof_jupyter.capture.ledger import Ledger
from dlprof_jupyter.capture.safe_points import SafePoints
from dlprof_jupyter.machine.meters import Meters

from support.models import calls, phase_ms

BATCH = torch.ones(2, 8)


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(sampler, "WHOLE_EVENTS", 2000)
    monkeypatch.setattr(sampler, "_WINDOW_EVENTS", 200)


@pytest.fixture
def spend(monkeypatch):
    """The run's clock moves when the profiled code says so, and by 1 ns at each reading."""
    fake = SimpleNamespace(ns=0, process_time_ns=time.process_time_ns)
    readings = itertools.count()
    fake.perf_counter_ns = lambda: fake.ns + next(readings)
    monkeypatch.setattr(clock, "time", fake)

    def spend(ms):
        fake.ns += ms * 1_000_000

    return spend


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(BATCH).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("steps", [3, 200])
def test_each_phase_and_step_gets_its_own_time(monkeypatch, spend, steps):
    monkeypatch.setattr(sampler, "WHOLE_EVENTS", 1000)

    class Model(nn.Linear):
        def forward(self, batch):
            spend(2)
            return super().forward(batch)

    class Optimizer(torch.optim.Optimizer):
        def step(self):
            spend(4)

    def collate(_):
        spend(1)
        return torch.ones(2, 2)

    model = Model(2, 2)
    model.weight.register_hook(lambda _: spend(3))
    optimizer, gradient = Optimizer(model.parameters(), {}), torch.ones(2, 2)
    with dl.record() as r:
        for batch in torch.utils.data.DataLoader(range(steps), collate_fn=collate):
            output = model(batch)
            spend(5)
            output.backward(gradient)
            optimizer.step()
    planted = {"data": 1, "forward": 2, "backward": 3, "optimizer": 4, "other": 5}
    found = {phase: ms / steps for phase, ms in phase_ms(r.profile).items() if ms > 0.01}
    assert found == pytest.approx(planted, rel=1e-3)
    assert list(r.profile.steps["total_ms"]) == pytest.approx([15] * steps, rel=1e-3)
    assert r.profile.stats.sampled == (steps > 3)
    assert calls(r.profile, "aten::addmm") == steps


def test_a_long_loop_is_sampled_and_scaled(small_budget, spend):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    model.register_forward_hook(lambda *_: spend(1))
    model[0].weight.register_hook(lambda _: spend(1))
    with dl.record() as r, record_function("epoch"):
        train(model, 3000)
    profile, steps = r.profile, r.profile.steps
    assert len(steps) == 3000
    assert profile.stats.sampled
    assert steps["recorded"].sum() < 1500
    assert steps["recorded"][1000:].any()
    tanh = profile.ops.set_index("name").loc["aten::tanh"]
    assert tanh["calls"] == 3000
    assert tanh["recorded_calls"] == pytest.approx(steps["recorded"].sum(), abs=5)
    assert (calls(profile, "epoch"), calls(profile, "Optimizer.step#SGD.step")) == (1, 3000)
    assert list(profile.modules["calls"]) == pytest.approx([3000] * 3, abs=5)
    assert profile.stats.slowdown_measured
    assert "Sampled" in repr(profile)


def test_full_records_everything(small_budget):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    with dl.record(full=True) as r:
        train(model, 300)
    assert not r.profile.stats.sampled
    assert r.profile.steps["recorded"].all()
    assert (r.profile.ops["calls"] == r.profile.ops["recorded_calls"]).all()
    assert calls(r.profile, "aten::tanh") == 300


def test_an_evaluation_after_the_budget_gets_its_own_sample(small_budget, spend):
    model, judge = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())
    for module in (model, judge):
        module.register_forward_hook(lambda *_: spend(1))
    with dl.record() as r:
        train(model, 500)
        with torch.no_grad():
            for _ in range(1000):
                judge(BATCH)
    assert calls(r.profile, "aten::sigmoid") == pytest.approx(1000, abs=5)
    assert calls(r.profile, "aten::sum") >= 499


def test_a_stall_does_not_multiply_what_follows_it(small_budget):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    with dl.record() as r:
        for _ in range(2):
            train(model, 500)
            time.sleep(1)
            BATCH.cos()
    assert calls(r.profile, "aten::cos") <= 2
    assert phase_ms(r.profile)["other"] >= 2000
    assert r.profile.ops["self_ms"].sum() <= r.profile.wall_ms - 1900


def test_code_without_steps_is_bounded(small_budget):
    with dl.record() as r:
        for _ in range(1_000_000):
            BATCH.neg()
    negation = r.profile.ops.set_index("name").loc["aten::neg"]
    assert negation["recorded_calls"] < 600_000 and negation["calls"] > negation["recorded_calls"]
    assert any("estimates" in note for note in r.profile.notes)


def test_one_slow_call_without_steps_is_recorded_whole():
    with dl.record() as r:
        for _ in range(4):
            time.sleep(0.2)
            BATCH.neg()
    assert not r.profile.stats.sampled
    assert calls(r.profile, "aten::neg") == 4


def test_a_module_that_spans_several_reads_is_one_call():
    class Patient(nn.Module):
        def forward(self, value):
            for _ in range(3):
                time.sleep(0.2)
                value = value.exp()
            return value

    model = nn.Sequential(Patient())
    with dl.record() as r:
        model(BATCH.clone().requires_grad_()).sum().backward()
    modules = r.profile.modules.set_index("path")
    assert list(modules["calls"]) == [1, 1]
    assert modules.loc["model.0", "forward_ms"] >= 590
    assert modules.loc["model.0", "backward_ms"] > 0
    assert phase_ms(r.profile)["forward"] >= 600


class TestLedger:
    """On a fake clock: each span is (key, phase, length, time inside the operator if recorded)."""

    op = Signature("aten::op")

    def settled(self, spans):
        ledger, now = Ledger(), 0
        for key, phase, length, inside in spans:
            ledger.set_recording(inside is not None, now)
            ledger.begin(key, phase, now)
            span, now = ledger.span, now + length
            ledger.end(now)
            if span is not None:
                ledger.prepare_samples()
                span.sample.tally.ops[self.op, phase, False].add(inside)
                ledger.settle()
        phases = ledger.close(now)
        return phases, next(iter(ledger.tally.ops.values())), ledger.covered_ns

    def test_warm_up_is_not_multiplied(self):
        spans = [("f", "forward", 900, 800), ("f", "forward", 20, 10)]
        phases, op, covered = self.settled(spans + [("f", "forward", 10, None)] * 8)
        assert phases == {"forward": 1000, "other": 0}
        assert (op.calls, op.recorded, op.total, covered) == (10, 2, 800 + 10 + 40, 1000)

    def test_each_window_stands_for_the_steps_before_it(self):
        slow = [("f", "forward", 100, None)] * 4 + [("f", "forward", 100, 100)]
        _, op, _ = self.settled([("f", "forward", 10, 1), *slow])
        assert (op.calls, op.total) == (6, 501)

    def test_an_unseen_wait_is_not_charged_to_operators(self):
        spans = [("gap", "other", 8, 4), ("gap", "other", 8, 4), ("gap", "other", 5000, None)]
        phases, op, covered = self.settled(spans)
        assert (phases["other"], op.total, covered) == (5016, 13, 26)


@pytest.mark.parametrize(("owner", "method"), [(Meters, "read"), (SafePoints, "busy_threads")])
def test_a_pause_inside_a_module_is_not_charged_to_it(monkeypatch, owner, method):
    class Waits(nn.Module):
        def forward(self):
            for _ in range(25):
                time.sleep(0.01)

    def delayed(self):
        time.sleep(0.15)
        return original(self)

    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, delayed)
    with dl.record() as r:
        Waits()()
    assert r.profile.stats.paused_ms >= 150
    assert r.profile.modules["forward_ms"].sum() < phase_ms(r.profile)["forward"] + 100
