"""Recording on a real GPU, against torch.profiler. Skipped without one."""

import time

import pytest
import torch
from pytest import approx
from torch import nn

import dlprof_jupyter as dl
import dlprof_jupyter.nn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def training():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 10)
    ).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images, labels = torch.randn(4, 3, 16, 16), torch.zeros(4, dtype=torch.long, device="cuda")

    def step():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.cuda()), labels)
        loss.backward()
        optimizer.step()
        return loss

    step(), step()
    return step, model, optimizer


def recorded(step, steps, **options):
    with dl.record(**options) as recording:
        for _ in range(steps):
            step()
    return recording.profile


def test_operators_and_kernels_equal_those_of_torchs_profiler(training, tmp_path):
    step, *_ = training
    ours = recorded(step, 6, full=True)
    with torch.profiler.profile() as profiler:
        for _ in range(6):
            step()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    theirs = dl.load(tmp_path / "trace.json")

    def calls(table, *keys):
        return table.groupby(list(keys))["calls"].sum().to_dict()

    assert calls(ours.kernels, "name", "op") == calls(theirs.kernels, "name", "op")
    assert set(ours.ops["name"]) == set(theirs.ops["name"])
    assert set(ours.kernels["phase"]) >= {"forward", "loss", "backward", "optimizer"}
    assert ours.environment.device == torch.cuda.get_device_name()


def test_autograds_own_thread_is_not_taken_for_a_second_model(training):
    profile = recorded(training[0], 4)
    assert len(profile.steps) == 4 and not any("threads" in note for note in profile.notes)
    assert profile.modules.set_index("type")["backward_ms"]["Conv2d"] > 0


@pytest.mark.parametrize("full", [True, False])
def test_work_that_is_queued_at_a_pause_keeps_its_kernels_and_its_time(full):
    layer = nn.Linear(8192, 8192, bias=False, device="cuda").requires_grad_(False)
    data = torch.ones(4096, 8192, device="cuda")
    layer(data), torch.cuda.synchronize()
    profile = recorded(lambda: layer(data), 300, full=full)
    products = profile.kernels[profile.kernels["op"] == "aten::mm"]
    assert products["calls"].sum() == approx(300)
    assert profile.stats.device_busy_ms <= profile.wall_ms * (1 if full else 1.1)


def test_a_sampled_run_scales_its_kernels(training):
    step, *_ = training
    each = recorded(step, 3).kernels["calls"].sum() / 3
    profile = recorded(step, 1500)
    assert profile.stats.sampled and profile.kernels["calls"].sum() == approx(1500 * each, rel=0.01)


def test_a_cuda_graph_can_be_captured_and_replayed():
    data, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with dl.record() as recording:
        with torch.cuda.graph(graph):
            time.sleep(0.4)
            data += 1
        graph.replay()
    assert data[0].item() == 1 and not recording.profile.kernels.empty


def test_memory_is_that_of_the_gpu():
    with dl.record(memory=True) as recording:
        torch.empty(1 << 24, device="cuda").fill_(1)
    stats = recording.profile.stats
    assert (stats.peak_bytes, stats.peak_device) == (4 << 24, "cuda:0")


def test_a_recording_can_be_simulated_saved_and_exported(training, tmp_path):
    profile = recorded(training[0], 5)
    profile.save(tmp_path / "gpu.dlprof")
    profile.export(tmp_path / "gpu.json", "chrome")
    result = dl.simulate(dl.load(tmp_path / "gpu.dlprof"))
    assert 0 < result.active_ms < result.step_ms
    assert "GPU" in repr(profile)


def test_work_on_the_cpu_is_not_taken_for_the_gpus():
    square = torch.ones(64, 64)
    profile = recorded(lambda: (square @ square, time.sleep(0.001)), 3)
    assert profile.kernels.empty and profile.environment.device is None
    assert set(profile.ops["name"]) <= {"aten::matmul", "aten::mm", "aten::resolve_conj"}
    assert profile.project().coverage > 0.5


def test_what_times_a_cpu_refuses_a_gpu(training):
    step, model, optimizer = training
    for refused in (
        lambda: recorded(step, 2).project(),
        lambda: dl.predict(step),
        lambda: dl.optimize(step, model, optimizer, budget=10),
        lambda: dl.tune(step, budget=5),
        lambda: dl.scale(step, model, layouts=[(1, 1)], budget=5),
    ):
        with pytest.raises(dl.DlprofError, match="GPU"):
            refused()


def test_our_layers_and_backend_give_the_same_results_there(training):
    logits = torch.randn(3000, 264, requires_grad=True)
    targets = (torch.rand(3000, 264) < 0.01).float()
    results = []
    for device in ("cpu", "cuda"):
        weights = logits.detach().to(device, copy=True).requires_grad_()
        loss = dl.nn.sigmoid_focal_loss(weights, targets.to(device), reduction="mean")
        loss.backward()
        dl.nn.Lamb([weights], lr=0.1).step()
        results.append((loss.cpu(), weights.cpu()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    model, images = training[1].eval(), torch.randn(4, 3, 16, 16, device="cuda")
    torch.testing.assert_close(torch.compile(model, backend="dlprof")(images), model(images))
    assert dl.graph_width(model, images) == 1
