"""The backend gives eager's results under every kind of plan, and survives what users do."""

import _thread
import copy
import os
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dlprof_jupyter as dl
from dlprof_jupyter.scheduler import backend, learner, policy, pools
from dlprof_jupyter.scheduler.policy import Variant
from dlprof_jupyter.scheduler.race import Race
from dlprof_jupyter.scheduler.report import schedules
from dlprof_jupyter.threads import settings as threads
from dlprof_jupyter.threads.settings import scheduler_activity
from dlprof_jupyter.views.blocks import Chart, ViewOptions
from dlprof_jupyter.views.catalogue import encoded
from dlprof_jupyter.views.report_tabs import build_report

ON_THE_TEAM, ON_WORKERS = Variant(4, 1, False), Variant(2, 2, False)
PLANS = [ON_THE_TEAM, ON_WORKERS, Variant(3, 1, True), Variant(2, 2, True, sibling=True)]
STEPS = 7
pytestmark = pytest.mark.usefixtures("force_plan")


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout(0.3))
            for _ in range(3)
        )

    def forward(self, images):
        return torch.cat([branch(images) for branch in self.branches], 1)


class RandomGraph(nn.Module):
    def __init__(self, seed):
        super().__init__()
        chance = random.Random(seed)
        self.weights = nn.ParameterList(torch.randn(32, 32) / 6 for _ in range(3))
        self.steps = [
            (chance.randrange(11), chance.randrange(2 + n), chance.randrange(2 + n))
            for n in range(24)
        ]

    def forward(self, first, second):
        values = [first, second]
        for kind, i, j in self.steps:
            a, b = values[i], values[j]
            if kind < 2:
                new = (a + 0) @ self.weights[j % 3]
            elif kind == 2:
                new = a.t()
            elif kind == 3:
                new = a.add_(b * 0.5)
            elif kind == 4:
                a[:8].mul_(0.5)
                new = a - b
            elif kind == 5:
                a[3] = b[5] * 2
                new = a.view_as(a)
            elif kind == 6:
                new = a + torch.rand(32, 32)
            elif kind == 9:
                new = functional.relu(functional.linear(a + 0, self.weights[j % 3])) + 0
            elif kind == 10:
                product = functional.linear(a + 0, self.weights[j % 3])
                new = functional.relu(product) - product
            else:
                new = functional.dropout(a, 0.2) if kind == 7 else (a + b).sin()
            values.append(new)
        return torch.stack(values)


def compiled(model, **options):
    return torch.compile(model, backend="dlprof", **options)


def latest():
    return schedules.latest[-1]


def co_runs(report):
    return [any(len(stage) > 1 for stage in one.schedule.stages) for one in report.passes]


def outcome(model, call, inputs, seed):
    inputs = [one.clone() for one in inputs]
    torch.manual_seed(seed)
    model.zero_grad()
    output = call(*inputs)
    if output.requires_grad:
        output.float().square().mean().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return output, inputs, gradients, list(model.buffers()), torch.rand(1)


def assert_same_as_eager(model, *inputs, steps=STEPS, wrap=lambda call: call, **tolerances):
    reference, scheduled = copy.deepcopy(model), compiled(model)
    for seed in range(steps):
        expected = outcome(reference, wrap(reference), inputs, seed)
        actual = outcome(model, wrap(scheduled), inputs, seed)
        assert_close(actual, expected, **({"rtol": 1e-3, "atol": 1e-4} | tolerances))
    return scheduled


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_with_writes_views_and_randomness(force_plan, executor, seed, training):
    force_plan(PLANS[seed % len(PLANS)])
    with torch.set_grad_enabled(training):
        assert_same_as_eager(RandomGraph(seed), torch.randn(32, 32), torch.randn(32, 32), steps=12)
    assert latest().chosen == PLANS[seed % len(PLANS)]
    assert len(latest().passes) == 1 + training


@pytest.mark.parametrize("plan", [ON_THE_TEAM, ON_WORKERS], ids=str)
@pytest.mark.slow
def test_training_co_runs_forward_and_backward(force_plan, executor, plan):
    force_plan(plan)
    assert_same_as_eager(Branches(), torch.randn(4, 4, 12, 12))
    assert co_runs(latest()) == [True, True]
    assert ("DLPROF_NATIVE=0" in latest().note) if executor == "python" else not latest().note
    assert torch.get_num_threads() == 4
    blocks = build_report("schedule", ViewOptions())
    assert encoded(blocks)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_and_autocast_reach_the_pools(mode):
    model, images = Branches(), torch.randn(4, 4, 12, 12)
    with mode(), torch.autocast("cpu"):
        output = assert_same_as_eager(model, images, atol=0.05, rtol=0.05)(images)
    assert output.dtype == torch.bfloat16 and not output.requires_grad
    assert co_runs(latest()) == [True]


def test_sparse_gradients_are_made_side_by_side():
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = nn.ModuleList(nn.EmbeddingBag(20, 8, sparse=True) for _ in range(4))

        def forward(self, indices):
            return torch.stack([bag(indices) for bag in self.bags])

    assert_same_as_eager(Tables(), torch.randint(20, (16, 3)))
    assert not any(operator.alone for operator in latest().passes[1].operators)


def test_a_result_that_backward_also_needs_keeps_its_gradient_and_its_guard():
    layer = nn.Linear(8, 8)

    def results(x):
        hidden = layer(x).relu()
        return hidden, hidden.detach(), layer(hidden).tanh()

    scheduled, x = compiled(results), torch.randn(4, 8)
    for _ in range(STEPS):
        outputs = [call(x) for call in (scheduled, results)]
        assert [one.requires_grad for one in outputs[0]] == [True, False, True]
        assert_close(*(torch.autograd.grad((a + c).sum(), layer.weight) for a, _, c in outputs))
    last = scheduled(x)[2]
    last.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        last.sum().backward()


@pytest.mark.parametrize("as_views", [False, True])
def test_weights_behind_an_unused_output_get_no_gradient(as_views):
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def heads(x):
        hidden = layers[0](x).tanh()
        return [one(hidden).view(-1) if as_views else one(hidden) for one in layers[1:]]

    losses = [lambda a, b: a.sum(), lambda a, b: b.sum(), lambda a, b: a.sum() + 0 * b.sum()]
    scheduled, x = compiled(heads), torch.randn(4, 8)
    for loss in losses * 3:
        weights = list(layers.parameters())
        both = (loss(*call(x)) for call in (scheduled, heads))
        assert_close(*(torch.autograd.grad(one, weights, allow_unused=True) for one in both))
    assert latest().chosen == ON_THE_TEAM


def test_learning_is_reported_until_the_plan_is_chosen():
    scheduled, x, answers = compiled(lambda x: x.sin() + x.cos()), torch.ones(8), []
    for _ in range(STEPS + 2):
        scheduled(x)
        answers.append(scheduler_activity.is_learning())
        assert scheduler_activity.is_learning() == answers[-1]
    assert answers[0] and not answers[-1] and answers == sorted(answers, reverse=True)


def test_a_graph_with_no_winning_plan_is_called_directly(monkeypatch):
    class FallbackWins(Race):
        def _judge(self):
            self.winner = 0

    monkeypatch.setattr(learner, "Race", FallbackWins)
    scheduled, x = compiled(lambda x: x.sin() + x.cos()), torch.ones(8)
    for _ in range(STEPS):
        scheduled(x)
    assert latest().chosen is None
    monkeypatch.delattr(backend._Graph, "_call_alone")
    monkeypatch.delattr(torch.fx._lazy_graph_module._LazyGraphModule, "real_recompile")
    assert_close(scheduled(x), x.sin() + x.cos())


def test_a_plan_that_won_by_chance_loses_its_place_and_can_win_it_back(monkeypatch):
    class ChallengerWins(Race):
        def _judge(self):
            if all(self.times()):
                self.winner = 1

    monkeypatch.setattr(learner, "Race", ChallengerWins)
    monkeypatch.setattr(policy, "FIRST_REMATCH_SECONDS", 0)
    model, images, chosen = Branches().eval(), torch.randn(2, 4, 6, 6), [None]
    scheduled, weight = compiled(model), model.branches[0][0].weight
    expected = torch.autograd.grad(model(images).sum(), weight)
    for _ in range(80):
        assert_close(torch.autograd.grad(scheduled(images).sum(), weight), expected)
        if schedules.recent and latest().chosen != chosen[-1]:
            chosen.append(latest().chosen)
    assert chosen[:4] == [None, ON_THE_TEAM, None, ON_THE_TEAM]


def test_modes_changed_inside_the_graph():
    class Mixed(Branches):
        def forward(self, images):
            with torch.no_grad():
                frozen = self.branches[0](images)
            return frozen + self.branches[1](images)

    assert_same_as_eager(Mixed(), torch.randn(4, 4, 12, 12))
    assert latest().chosen == ON_THE_TEAM


def test_inputs_that_overlap_only_in_a_later_call():
    def write_then_read(a, b):
        a.add_((a @ a).sum() * 0 + 1)
        return b * 2

    scheduled = compiled(write_then_read)
    for _ in range(STEPS):
        scheduled(torch.zeros(200, 200), torch.zeros(200, 200))
    shared = torch.zeros(200, 200)
    assert scheduled(shared, shared[:]).unique().tolist() == [2]


def lookups(table, *indices):
    return sum(functional.embedding(one, table).sin() for one in indices)


@pytest.mark.parametrize("plan", [ON_THE_TEAM, ON_WORKERS], ids=str)
def test_an_error_in_any_pool_reaches_the_caller(force_plan, executor, plan):
    force_plan(plan)
    scheduled, table = compiled(lookups), torch.randn(10, 64)
    good = [torch.randint(10, (50,)) for _ in range(4)]
    for _ in range(STEPS):
        scheduled(table, *good)
    for bad in range(4):
        with pytest.raises(IndexError, match="out of range"):
            scheduled(table, *(one + (10 if n == bad else 0) for n, one in enumerate(good)))
        assert_close(scheduled(table, *good), lookups(table, *good))
    assert co_runs(latest()) == [True]


@pytest.mark.parametrize("plan", [ON_THE_TEAM, ON_WORKERS], ids=str)
def test_an_interrupt_passes_and_leaves_the_pools_usable(force_plan, plan, monkeypatch):
    monkeypatch.setenv("DLPROF_NATIVE", "0")
    force_plan(plan)
    model, images = Branches().eval().requires_grad_(False), torch.randn(4, 4, 12, 12)
    scheduled, run = assert_same_as_eager(model, images), pools._Job.run_elsewhere

    def interrupting(job, pool):
        if pool == 1:
            _thread.interrupt_main()
        run(job, pool)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pools._Job, "run_elsewhere", interrupting)
        scheduled(images)
    assert torch.get_num_threads() == 4
    assert not backend._process.is_in_a_pass and not backend._process.lock._is_owned()
    assert_close(scheduled(images), model(images))


def test_calls_from_several_threads():
    model, images = Branches().eval().requires_grad_(False), torch.randn(4, 4, 12, 12)
    scheduled = assert_same_as_eager(model, images)
    with ThreadPoolExecutor(3) as executor:
        outputs = list(executor.map(lambda n: scheduled(images + n), range(30)))
    assert_close(outputs, [model(images + n) for n in range(30)], rtol=1e-4, atol=1e-4)


def test_a_foreign_operator_stays_on_the_caller_and_may_call_a_scheduled_graph():
    inner, seen = compiled(lambda x: x.sin() + x.cos()), set()

    @torch.library.custom_op("dlprof_test::nested", mutates_args=())
    def nested(x: torch.Tensor) -> torch.Tensor:
        seen.add(threading.current_thread())
        return inner(x)

    nested.register_fake(torch.empty_like)
    outer, x = compiled(lambda x: nested(x * 2) + nested(x * 3) + x.exp()), torch.randn(64)
    for _ in range(STEPS):
        assert_close(outer(x), sum((x * n).sin() + (x * n).cos() for n in (2, 3)) + x.exp())
    assert seen == {threading.main_thread()}


def test_a_forked_child_does_not_wait_for_threads_it_lacks():
    scheduled, x = compiled(lambda x: x * 2 + x * 3 + x * 4), torch.ones(8)
    for _ in range(STEPS):
        scheduled(x)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        threading.Timer(20, os._exit, [2]).start()
        try:
            os._exit(int(scheduled(x)[0] != 9))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.slow
def test_checkpointing_around_a_scheduled_model(reentrant):
    def wrap(call):
        return lambda x: checkpoint(call, x.requires_grad_(), use_reentrant=reentrant)

    assert_same_as_eager(Branches(), torch.randn(4, 4, 12, 12), wrap=wrap)


def test_a_graph_that_cannot_be_scheduled_still_runs_and_says_why():
    class Inside(Branches):
        def forward(self, images):
            return checkpoint(self.branches[0][0], images, use_reentrant=False)

    assert_same_as_eager(Inside(), torch.randn(4, 4, 12, 12), steps=2)
    assert "checkpoint" in build_report("schedule", ViewOptions())[-1].text


def test_graph_breaks_changing_shapes_and_a_kept_graph(executor):
    layer = nn.Linear(8, 8)

    def broken(x):
        y = layer(x).sin() + layer(x * 2).reshape(len(x), 2, 4).flatten(1)
        torch._dynamo.graph_break()
        return (y.cos() + y.exp()).sum()

    scheduled = compiled(broken)
    for rows in [3, 5, 7] * 11:
        x = torch.randn(rows, 8)
        loss, expected = scheduled(x), torch.autograd.grad(broken(x), layer.weight)
        assert_close(torch.autograd.grad(loss, layer.weight, retain_graph=True), expected)
        assert_close(torch.autograd.grad(loss, layer.weight), expected)
    assert "sizes" in latest().name and latest().chosen == ON_THE_TEAM


@pytest.mark.slow
def test_recording_sets_the_scheduler_aside_and_says_so():
    model, images = Branches(), torch.randn(4, 4, 12, 12)
    scheduled = assert_same_as_eager(model, images)
    with pytest.warns(UserWarning, match="without the scheduler"), dl.record() as recording:
        scheduled(images).sum().backward()
    ops = recording.profile.ops
    assert ops[ops.name == "aten::convolution_backward"].calls.sum() == 3


@pytest.mark.slow
def test_a_real_race_ends_and_inter_takes_effect_without_compiling(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(threads.requested, "pools", None)
    for name, value in {"MOST_ROUNDS": 2, "MOST_BLOCK_STEPS": 1, "PROMISING": 1e9}.items():
        monkeypatch.setattr(policy, name, value)
    for name in ("IN_PYTHON", "IN_NATIVE_CODE"):
        monkeypatch.setattr(policy, name, policy.Costs(0, 0, 0, 8))
    scheduled, images = compiled(Branches()), torch.randn(4, 4, 12, 12)
    for wanted in (1, 3):
        threads.requested.pools = wanted
        with torch.compiler.set_stance("fail_on_recompile" if wanted == 3 else "default"):
            for _ in range(60):
                scheduled(images).sum().backward()
                if not scheduler_activity.is_learning():
                    break
        names = [plan.name for plan in latest().plans]
        assert names[0] == "Dynamo's own graph" and f"inter={wanted}" in latest().name
        assert {name[0] for name in names if "pools" in name} == ({"3"} if wanted == 3 else set())
    assert any(isinstance(block, Chart) for block in build_report("schedule", ViewOptions()))


def test_options_are_refused():
    with pytest.raises(Exception, match="takes no mode"):
        compiled(torch.nn.ReLU(), mode="max-autotune")(torch.ones(1))
