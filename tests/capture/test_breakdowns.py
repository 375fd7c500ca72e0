import time
from collections import Counter

import pytest
import torch
from torch import nn
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dlprof_jupyter as dl

from support.models import Trainer, calls, phase_ms


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.05)
        return gradient


class SlowBackward(nn.Module):
    def forward(self, value):
        return Slow.apply(value)


def test_phases_add_up_to_the_wall_time(profile):
    assert " ".join(profile.phases["phase"]) == "data forward loss backward optimizer other"
    assert (profile.phases["total_ms"] > 0).all()
    assert profile.phases["total_ms"].sum() == pytest.approx(profile.wall_ms)
    assert profile.ops["self_ms"].sum() <= profile.wall_ms


def test_operators_fall_in_their_phase(profile):
    phases = profile.ops.groupby("name")["phase"].agg(set)
    assert phases["aten::stack"] == {"data"}
    assert phases["aten::conv2d"] == {"forward"}
    assert phases["aten::log_softmax"] == {"loss"}
    assert phases["aten::convolution_backward"] == {"backward"}
    assert phases["Optimizer.step#SGD.step"] == {"optimizer"}


def test_planted_delays_land_in_their_phase():
    class SlowData(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            time.sleep(0.03)
            return torch.ones(4)

    model = nn.Sequential(nn.Linear(4, 4), SlowBackward())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: time.sleep(0.02))
    with dl.record() as r:
        for batch in torch.utils.data.DataLoader(SlowData()):
            model(batch).sum().backward()
            optimizer.step()
            time.sleep(0.04)
    phases = phase_ms(r.profile)
    # Sleeps give lower bounds; as the phases add up, none can have gone elsewhere.
    for phase, least in {"data": 60, "backward": 100, "optimizer": 40, "other": 80}.items():
        assert phases[phase] >= least
    assert sum(phases.values()) == pytest.approx(r.profile.wall_ms)
    assert r.profile.modules.set_index("path").loc["model.1", "backward_ms"] >= 99


def test_a_hand_written_loss_is_loss_and_a_metric_is_not():
    model, target = nn.Linear(4, 4), torch.ones(2, 4)
    with dl.record() as r:
        output = model(target)
        output.detach().argmax()
        (output - target).abs().mean().backward()
    phases = r.profile.ops.groupby("name")["phase"].agg(set)
    assert phases["aten::abs"] == phases["aten::mean"] == {"loss"}
    assert phases["aten::argmax"] == {"other"}


def test_a_closure_is_not_charged_to_the_optimizer():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with dl.record() as r:
        for _ in range(3):
            optimizer.step(lambda: model(torch.ones(4).exp()).square().sum().backward())
    phases = r.profile.ops.groupby("name")["phase"].agg(set)
    assert (phases["aten::linear"], phases["aten::square"]) == ({"forward"}, {"loss"})
    assert phases["aten::exp"] == {"other"} and "optimizer" in phases["aten::add_"]
    assert len(r.profile.steps) == 3


def test_modules_have_paths_and_inclusive_times(profile):
    modules = profile.modules.set_index("path")
    layers = [f"model.backbone.{index}" for index in range(4)]
    assert set(modules.index) == {"model", "model.backbone", "model.head", *layers}
    assert (modules["calls"] == 4).all()
    assert modules.loc["model.head", "type"] == "Linear"
    assert (modules["backward_ms"] > 0).all()
    for column in ("forward_ms", "backward_ms"):
        assert modules.loc["model", column] == pytest.approx(modules[f"self_{column}"].sum())


def test_frozen_layers_have_no_backward_time():
    trainer = Trainer(frozen=True)
    with dl.record() as r:
        trainer.train(2)
    backward = r.profile.modules.set_index("path")["backward_ms"]
    assert backward["model.backbone"] == 0 < backward["model.head"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_modules_are_counted_once(reentrant):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.Linear(4, 4), SlowBackward(), nn.Tanh())

        def forward(self, value):
            return checkpoint(self.inner, value, use_reentrant=reentrant)

    model = Outer()
    with dl.record() as r:
        model(torch.ones(4, requires_grad=True)).sum().backward()
    modules = r.profile.modules.set_index("path")
    assert len(modules) == 5
    assert (modules["calls"] == 1).all()
    assert modules.loc["model.inner.1", "backward_ms"] >= 49


def test_two_models_of_one_class_stay_apart():
    pair = [nn.Linear(2, 2), nn.Linear(2, 2)]
    with dl.record() as r:
        pair[1](pair[0](torch.ones(2)))
    assert list(r.profile.modules["path"]) == ["Linear", "Linear#2"]


def test_labels_show_with_their_own_time():
    with dl.record() as r:
        for _ in range(2):
            with record_function("my label"):
                time.sleep(0.02)
                torch.ones(2)
    label = r.profile.ops.set_index("name").loc["my label"]
    assert (label["kind"], label["calls"]) == ("label", 2)
    assert label["total_ms"] >= 40


def test_counts_and_results_equal_those_of_torchs_profiler():
    ours, theirs, plain = Trainer(), Trainer(), Trainer()
    plain.train(6)
    with dl.record(full=True) as r:
        ours.train(6)
    with torch.profiler.profile(record_shapes=True) as reference:
        theirs.train(6)
    expected = Counter({row.key: row.count for row in reference.key_averages()})
    assert Counter(r.profile.ops.groupby("name")["calls"].sum().to_dict()) == expected
    assert all(map(torch.equal, ours.model.parameters(), plain.model.parameters()))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(12, 7), (3, 5, 12)),
        (nn.Conv1d(4, 6, 3, stride=2), (2, 4, 21)),
        (nn.Conv2d(4, 6, 3, stride=2, padding=1, dilation=2), (2, 4, 15, 13)),
        (nn.Conv2d(4, 6, 3), (1, 4, 8, 8)),
        (nn.Conv3d(2, 4, 2), (2, 2, 5, 5, 5)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1), (2, 4, 7, 7)),
    ],
)
def test_flops_equal_torchs_count(layer, shape):
    value = torch.ones(shape, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        layer(value).sum().backward()
    with dl.record() as r:
        layer(value).sum().backward()
    heavy = r.profile.ops[r.profile.ops["name"].str.contains("conv|mm")]
    assert heavy["flops"].sum() == counter.get_total_flops()


def test_flops_and_bytes_by_hand():
    left, right, query = torch.ones(8, 16), torch.ones(16, 4), torch.ones(2, 3, 10, 8)
    depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
    with dl.record() as r, torch.no_grad():
        left @ right
        nn.functional.scaled_dot_product_attention(query, query, query)
        depthwise(torch.ones(2, 8, 6, 6))
    totals = r.profile.ops.groupby("name")[["flops", "bytes"]].sum(min_count=1)
    assert tuple(totals.loc["aten::mm"]) == (2 * 8 * 16 * 4, 4 * (128 + 64 + 32))
    assert totals.loc["aten::matmul"].isna().all()
    assert totals["flops"].filter(like="attention").sum() == 4 * 2 * 3 * 10 * 10 * 8
    assert totals["flops"].filter(like="conv").sum() == 2 * (2 * 8 * 6 * 6) * 9


def test_the_peak_and_who_held_it():
    earlier = torch.empty(500_000)
    with dl.record(memory=True) as r:
        del earlier
        first = torch.zeros(1_000_000)
        second = first.exp()
        del first, second
        torch.ones(250_000)
    held = r.profile.memory.set_index("op")
    assert r.profile.stats.peak_bytes == 8_000_000 == held["at_peak_bytes"].sum()
    assert held.loc["aten::exp", "at_peak_bytes"] == 4_000_000
    assert tuple(held.loc["aten::ones", ["at_peak_bytes", "allocated_bytes"]]) == (0, 1_000_000)


def test_the_machine_is_described(profile):
    assert profile.environment.torch == torch.__version__
    assert profile.environment.intra_threads == torch.get_num_threads()
    assert profile.stats.cpu_ms > 0
    assert profile.stats.step_p50_ms <= profile.stats.step_p95_ms <= profile.stats.step_p99_ms
    assert calls(profile, "aten::conv2d") == 8
