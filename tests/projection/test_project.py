import math
import os
import signal
import threading
import time

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import dlprof_jupyter as dl
from dlprof_jupyter.analysis.traffic import dense
from dlprof_jupyter.api.profile import project_with_curve
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.capture.aggregator import Aggregator
from dlprof_jupyter.projection.replay import replayer
from dlprof_jupyter.projection.replay.calls import Call, Refusal, Replay
from dlprof_jupyter.projection.replay.stopwatch import time_call
from dlprof_jupyter.trials.worker import Worker
from dlprof_jupyter.views.blocks import ViewOptions
from dlprof_jupyter.views.catalogue import build, encoded
from dlprof_jupyter.views.projection import previews

pytestmark = pytest.mark.slow


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.norm, self.pointwise = nn.BatchNorm2d(16), nn.Conv2d(16, 24, 1)
        self.left, self.right = nn.Conv2d(24, 8, 3, padding=1), nn.Conv2d(24, 8, 1)
        self.words, self.lstm = nn.Embedding(50, 8), nn.LSTM(8, 16, batch_first=True)
        self.head = nn.Linear(16, 5)

    def forward(self, images, tokens):
        middle = self.pointwise(self.norm(self.depthwise(images)).relu())
        pooled = functional.max_pool2d(torch.cat([self.left(middle), self.right(middle)], 1), 32)
        states = self.lstm(self.words(tokens))[0][:, None]
        attended = functional.scaled_dot_product_attention(states, states, states)
        return self.head((attended.mean((1, 2)) + pooled.flatten(1)).tanh().mul(2).exp())


@pytest.fixture(scope="module")
def projected():
    model, images, tokens = Mixed(), torch.randn(4, 16, 32, 32), torch.randint(50, (4, 6))
    optimizer, labels = torch.optim.Adam(model.parameters()), torch.tensor([0, 1, 2, 3])
    with dl.record(full=True) as recording:
        for _ in range(3):
            optimizer.zero_grad()
            functional.cross_entropy(model(images, tokens), labels).backward()
            optimizer.step()
    with FlopCounterMode(display=False) as counter:
        model(images, tokens).sum().backward()
    project_with_curve(recording.profile, 240)
    return recording.profile, counter.get_flop_counts()["Global"]


def test_every_heavy_operator_is_replayed_forward_and_backward(projected):
    profile, _ = projected
    table = profile.projection.table
    heavy = table[table["name"].str.contains("conv|mm$|rnn_layer|flash|pool|embedding_d|native_b")]
    assert {"forward", "backward"} <= set(heavy["phase"])
    unreplayed = heavy[heavy["note"].notna()]
    assert set(unreplayed["note"]) <= {"time between the operators inside it"}
    assert set(heavy["bound"][heavy["note"].isna()]) <= {"compute", "memory", "overhead"}


def test_the_figures_add_up(projected):
    profile, _ = projected
    result, ops = profile.projection, profile.ops
    counted = ops["self_ms"][ops["name"].str.startswith("aten::")].sum()
    assert result.measured_ms == pytest.approx(counted, rel=0.01)
    assert result.efficiency == pytest.approx(result.projected_ms / result.measured_ms)
    assert result.table["gain_ms"].is_monotonic_decreasing
    kept = result.table[result.table["coverage"] == 0]
    assert kept["projected_ms"].equals(kept["measured_ms"])
    assert result.coverage == pytest.approx(1 - kept["measured_ms"].sum() / result.measured_ms)
    assert result.primitives["coverage"][result.primitives["name"] == "convolution forward"].all()


def test_flops_agree_with_torchs_counter_and_with_counts_by_hand(projected):
    profile, counted = projected
    table = profile.projection.table

    def flops(pattern, phase):
        return table["flops"][table["name"].str.contains(pattern) & (table["phase"] == phase)].sum()

    assert flops("conv", "forward") == 3 * counted[torch.ops.aten.convolution]
    by_hand = {"flash|attention": 2 * 2 * 4 * 6 * 6 * 16, "lstm|rnn": 2 * 4 * 6 * 64 * (8 + 16)}
    for pattern, each in by_hand.items():
        assert flops(pattern, "forward") == pytest.approx(3 * each, rel=0.03)


def test_fusion_candidates_follow_the_real_links(projected):
    fusions = projected[0].projection.fusions.set_index("kind")
    pair = fusions.loc["depthwise + pointwise"]
    assert pair["module"].endswith("depthwise")
    assert pair["bytes_saved"] == 3 * 2 * 4 * (4 * 16 * 32 * 32)
    assert pair["training_ceiling"] == 1
    assert "convolution + norm + activation" in fusions.index
    assert fusions.loc[["element-wise chain"], "operators"].tolist() == ["add, tanh, mul, exp"]
    branches = fusions.loc[["convolution pair"]]
    assert not branches["worthwhile"].any()
    assert branches["reason"].str.contains("Other operators read").all()


def test_a_second_projection_measures_nothing(projected, monkeypatch):
    profile, first = projected[0], projected[0].projection
    monkeypatch.setattr("dlprof_jupyter.trials.pool.Worker", None)
    assert profile.project().projected_ms == first.projected_ms


def test_the_view_and_the_previews(projected):
    profile, _ = projected
    titles = {block.get("title") for block in encoded(build(profile, "projection", ViewOptions()))}
    assert {"Measured against projected", "Roofline", "Fusion candidates"} <= titles
    assert "best case" in repr(profile.projection)
    if len(curve := profile.projection.step_curve) > 1:
        assert curve[torch.get_num_threads()] == profile.stats.step_p50_ms / profile.stats.slowdown
        assert previews(profile, 1)[0].startswith("Predicted")


def test_a_log_is_projected_and_a_huge_shape_is_skipped(tmp_path):
    line = (
        "onednn_verbose,v1,primitive,exec,cpu,convolution,jit:other,forward_training,"
        "src:f32::blocked:abcd::f0 wei:f32::blocked:abcd::f0 bia:undef::undef::: "
        "dst:f32::blocked:abcd::f0,attr-scratchpad:user,alg:convolution_direct,"
        "mb{}_ic8oc8_ih16oh16kh3sh1dh0ph1_iw16ow16kw3sw1dw0pw1,{}\n"
    )
    (tmp_path / "run.log").write_text(line.format(2, 300) + line.format(2 * 10**9, 100))
    result = dl.load(tmp_path / "run.log").project()
    assert result.coverage == 0.75
    assert result.table["projected_ms"].iloc[1] == 100
    assert "replayed as" in result.table["note"].iloc[0]
    assert any("does not name its processor" in note for note in result.notes)


def crash_on_odd(number: int) -> int:
    return os.abort() if number % 2 else number


def test_a_crashing_replay_costs_only_itself(monkeypatch):
    monkeypatch.syspath_prepend(os.path.dirname(__file__))
    from test_project import crash_on_odd as importable

    with replayer.Replayer(Deadline(120), 1) as measuring:
        results = measuring.measure(importable, [2, 3, 4], 1, "")
    assert (results[2], results[4]) == (2, 4)
    assert "signal 6" in results[3].reason


def test_a_huge_call_is_refused_before_it_is_allocated():
    with pytest.raises(MemoryError, match="needs"):
        time_call(Call("mm", "default", (dense((10**6, 1)), dense((1, 10**6)))))
    assert isinstance(time_call(Call("mm", "default", (dense((2, 3)), dense((3, 4))))), Replay)
    assert isinstance(time_call(Call("mm", "default", (dense((2, 3)), dense((5, 4))))), Refusal)


def test_an_interrupt_leaves_no_worker(profile, monkeypatch, tmp_path):
    monkeypatch.setenv("DLPROF_CACHE", str(tmp_path))
    start, main = Worker.start, threading.main_thread().ident
    monkeypatch.setattr(
        Worker, "start", lambda *a: (start(*a), signal.pthread_kill(main, signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        profile.project()
    assert not psutil.Process().children() and profile.projection is None


def test_without_time_everything_keeps_its_measured_time(monkeypatch, tmp_path):
    monkeypatch.setenv("DLPROF_CACHE", str(tmp_path))
    with dl.record() as recording:
        torch.ones(5).exp()
    result = recording.profile.project(budget=1e-9)
    assert (result.coverage, result.projected_ms) == (0, result.measured_ms)
    assert math.isnan(result.efficiency)
    assert "ran out" in result.notes[0]


def test_a_profile_of_the_first_format_says_what_it_lacks():
    old = dl.load(os.path.join(os.path.dirname(__file__), "../fixtures/format-1.dlprof"))
    old.primitives = old.primitives[:0]
    with pytest.raises(dl.DlprofError, match="lacks the arguments"):
        old.project()


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": "2"}, {"budget": -1}])
def test_bad_arguments(profile, options):
    with pytest.raises(dl.DlprofError, match=next(iter(options))):
        profile.project(**options)


def test_a_pass_that_is_paused_half_way_is_linked_to_its_end(monkeypatch):
    read, add = [], Aggregator.add
    monkeypatch.setattr(Aggregator, "add", lambda *chunk: (add(*chunk), read.append(1)))

    class Waiting(nn.Module):
        def forward(self, values):
            values = values.exp().neg()
            while not read:
                time.sleep(0.001)
            return values.sin().cos()

    with dl.record() as recording:
        Waiting()(torch.ones(64, 64))
    assert recording.profile.dataflow["piece"].nunique() == 2
    assert set(recording.profile.project().fusions["operators"]) == {"exp, neg", "sin, cos"}
