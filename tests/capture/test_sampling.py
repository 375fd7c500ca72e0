import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.profiler import record_function

import dlprof_jupyter as dl
from dlprof_jupyter.analysis.events import Signature, Site
from dlprof_jupyter.analysis.step_times import slowdown_stats
from dlprof_jupyter.capture import sampler
from dlprof_jupyter.capture.ledger import Ledger
from dlprof_jupyter.capture.safe_points import SafePoints
from dlprof_jupyter.machine.meters import Meters
from dlprof_jupyter.profiles.tables import from_columns
from dlprof_jupyter.views.call_counts import calls_in, shown

from support.models import calls, phase_ms

BATCH = torch.ones(2, 8)


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(sampler, "WHOLE_EVENTS", 2000)
    monkeypatch.setattr(sampler, "_WINDOW_EVENTS", 200)


@pytest.fixture
def spend(fake_clock):
    return fake_clock.spend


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


def rows_of(profile, name):
    return list(profile.ops[profile.ops["name"] == name].itertuples())


def loop_with(extra, spend, steps, step_ms=1):
    model = nn.Linear(8, 8)
    with dl.record() as r, torch.no_grad():
        for number in range(steps):
            spend(step_ms)
            model(BATCH)
            extra(number)
    return r.profile


@pytest.mark.parametrize("period", [2, 7, 100])
def test_periodic_work_is_an_estimate_that_holds_the_count(small_budget, spend, period):
    profile = loop_with(lambda n: n % period or BATCH.cumsum(0), spend, 4200)
    (rare,), (regular,) = rows_of(profile, "aten::cumsum"), rows_of(profile, "aten::addmm")
    # Twice the 95% interval, since the windows fall at random.
    assert abs(rare.calls - 4200 / period) <= 2 * rare.calls_error
    assert not shown(calls_in([rare])).replace(",", "").isdigit()
    assert (regular.calls_error, shown(calls_in([regular]))) == (0, "4,200")


def test_long_rare_work_is_sought_out(small_budget, spend):
    def checkpoint(number):
        if number % 500 == 499:
            BATCH.cumsum(0)
            spend(80)

    profile = loop_with(checkpoint, spend, 5200)
    assert calls(profile, "aten::cumsum") == 10
    assert profile.stats.coverage > 0.99


def test_random_waits_change_no_count(small_budget, spend):
    model, chance = nn.Linear(8, 8), random.Random(0)

    def wait(*_):
        spend(chance.choice([4, 9, 30]) if chance.random() < 0.05 else 0.1)

    model.register_forward_hook(wait)
    model.weight.register_hook(wait)
    with dl.record() as r:
        train(model, 1500)
    assert r.profile.stats.sampled
    for name in ("aten::addmm", "aten::mm"):
        (row,) = rows_of(r.profile, name)
        assert (row.calls, row.calls_error) == (1500, 0)


def test_varying_shapes_leave_the_count_of_a_name_exact(small_budget, spend):
    inputs = [torch.ones(size) for size in range(1, 38)]
    rows = rows_of(loop_with(lambda n: inputs[n % 37].neg(), spend, 3000), "aten::neg")
    assert all(row.calls_error > 0 for row in rows)
    assert sum(row.name_calls_error for row in rows) == 0
    assert sum(row.calls for row in rows) == pytest.approx(3000, abs=19)


def test_a_slowdown_that_was_not_measured_is_unknown_if_large():
    steps = from_columns("steps", {"total_ms": [1.0] * 4, "recorded": [True] * 4})
    assert slowdown_stats(steps, 4e6, 1e6) == {}
    assert 1 < slowdown_stats(steps, 4e6, 4e4)["slowdown"] < 1.05


@pytest.mark.parametrize(("recorded_ms", "slowdown"), [(2.0, 2), (17.0, None)])
def test_steps_that_are_long_for_another_reason_give_no_slowdown(recorded_ms, slowdown):
    columns = {"total_ms": [recorded_ms] * 3 + [1.0] * 9, "recorded": [True] * 3 + [False] * 9}
    assert slowdown_stats(from_columns("steps", columns), 1e7, 2e6).get("slowdown") == slowdown


def test_a_late_peak_of_memory_is_seen(small_budget):
    with dl.record(memory=True) as r:
        train(nn.Linear(8, 8), 100)
        torch.empty(25_000_000)
    assert r.profile.stats.peak_bytes == pytest.approx(1e8, rel=0.001)
    assert not r.profile.stats.peak_sampled


def test_memory_of_other_threads_is_in_the_peak(capfd):
    def hold():
        block = torch.empty(10_000_000)
        time.sleep(0.3)
        del block

    older = [torch.ones(1) for _ in range(2000)]
    with dl.record(memory=True) as r:
        own = torch.empty(1_000_000)
        del older
        with ThreadPoolExecutor(1) as pool:
            pool.submit(hold).result()
        del own
    held = r.profile.memory.set_index("op")["at_peak_bytes"]
    assert dict(held) == {"(other threads)": 40_000_000, "aten::empty": 4_000_000}
    assert "≥ 44" in repr(r.profile)
    assert capfd.readouterr().err == ""


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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

    op = Site(Signature("aten::op"), None, None, None)

    def settled(self, spans):
        ledger, now = Ledger(), 0
        for key, phase, length, inside in spans:
            ledger.set_recording(inside is not None, now)
            ledger.begin(ledger.stratum(key, phase), now)
            span, now = ledger.span, now + length
            ledger.end(now)
            if span is not None:
                ledger.prepare_samples()
                span.sample.tally.ops[self.op, False].add(inside)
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
@pytest.mark.slow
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
