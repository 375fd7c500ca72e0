"""Steps, closures and ranks in traces."""

import json

import pytest
import torch
from torch import nn

import dlprof_jupyter as dl

from support.files import event
from support.models import phase_ms

NODE = "autograd::engine::evaluate_function: MmBackward0"


def written(path, events, **fields):
    path.write_text(json.dumps({"schemaVersion": 1, **fields, "traceEvents": events}))
    return path


def traced(tmp_path, run, scheduled=False):
    schedule = (lambda _: torch.profiler.ProfilerAction.RECORD) if scheduled else None
    with torch.profiler.profile(record_shapes=True, schedule=schedule) as profiler:
        run(profiler)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    return dl.load(tmp_path / "trace.json")


def label(name, start, length, **place):
    return event(name, start, length, "user_annotation", **place)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    ("tail", "kept"),
    [
        ([], False),
        (["aten::item"], False),
        (["enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"], False),
        (["aten::mm"], True),
    ],
)
def test_the_range_after_the_loop_is_no_step(tmp_path, steps, tail, kept):
    events = []
    for n in range(steps):
        events.append(label(f"ProfilerStep#{n}", 1000 * n, 1000))
        events += [event("aten::mm", 1000 * n + 200 * k + 1, 190) for k in range(5)]
    events.append(label(f"ProfilerStep#{steps}", 1000 * steps, 50))
    events += [event(name, 1000 * steps + 5, 10) for name in tail]
    profile = dl.load(written(tmp_path / "trace.json", events))
    assert profile.steps["total_ms"].tolist() == [1] * steps + ([0.05] if kept else [])


def test_a_step_that_only_launches_a_graph_is_a_step(tmp_path):
    events = [label(f"ProfilerStep#{n}", 1000 * n, 1000) for n in range(3)]
    for n in range(2):
        events += [
            event("cudaGraphLaunch", 1000 * n + 5, 10, "cuda_runtime", correlation=n + 1),
            event("sgemm", 1000 * n + 500, 900, "kernel", tid=7, pid=0, correlation=n + 1),
        ]
    events.append(event("cudaDeviceSynchronize", 2005, 400, "cuda_runtime", correlation=9))
    assert dl.load(written(tmp_path / "trace.json", events)).steps["step"].tolist() == [0, 1]


@pytest.mark.parametrize("marks_first", [False, True])
def test_steps_and_samples_of_a_real_loop(tmp_path, marks_first):
    model = nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def run(profiler):
        for batch in torch.utils.data.DataLoader(torch.randn(20, 8), batch_size=8):
            if marks_first:
                profiler.step()
            for part in batch.chunk(2):
                model(part).sum().backward()
            optimizer.step()
            if not marks_first:
                profiler.step()
        model.weight.sum().item()

    assert traced(tmp_path, run, scheduled=True).steps["samples"].tolist() == [8, 8, 4]


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [nn.Conv2d(3, 4, 3)], (5, 3, 8, 8)),
        (lambda: [nn.Linear(4, 4), nn.GRU(4, 4)], (7, 5, 4)),
        (lambda: [nn.LSTM(4, 4, batch_first=True)], (5, 7, 4)),
        (lambda: [nn.TransformerEncoderLayer(4, 2, 8)], (7, 5, 4)),
        (lambda: [nn.Linear(4, 4)], (5, 7, 4)),
    ],
)
def test_the_batch_is_told_from_the_sequence(tmp_path, layers, shape):
    model = nn.Sequential(*layers())
    profile = traced(tmp_path, lambda _: model(torch.randn(shape)), scheduled=True)
    assert profile.steps["samples"].tolist() == [5]


@pytest.mark.parametrize("backward_thread", [1, 2])
def test_phases_inside_a_closure(tmp_path, backward_thread):
    events = [
        label("Optimizer.step#SGD.step", 0, 1000),
        label("training_step", 10, 400),
        event("aten::mm", 100, 300, **{"Sequence number": 1}),
        label("Optimizer.zero_grad#SGD.zero_grad", 420, 30),
        event(NODE, 500, 400, tid=backward_thread, **{"Sequence number": 1}),
        event("aten::add_", 910, 80),
    ]
    phases = phase_ms(dl.load(written(tmp_path / "trace.json", events)))
    expected = {"forward": 0.3, "backward": 0.4, "optimizer": 0.13, "other": 0.17}
    assert phases == pytest.approx({"data": 0, "loss": 0, **expected})


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.LBFGS])
def test_a_real_closure(tmp_path, kind, live):
    frozen, model = nn.Conv1d(2, 2, 1).requires_grad_(False), nn.Linear(8, 4)
    optimizer, batch = kind(model.parameters(), 0.1), torch.randn(6, 2, 8)

    def closure():
        loss = nn.functional.mse_loss(model(frozen(batch)).tanh(), torch.zeros(6, 2, 4))
        optimizer.zero_grad()
        loss.backward()
        return loss

    def run(_=None):
        for _ in range(3):
            optimizer.step(closure)

    if live:
        with dl.record() as recording:
            run()
    profile = recording.profile if live else traced(tmp_path, run)
    phases = profile.ops.groupby("name")["phase"].agg(set)
    assert phases["aten::linear"] == phases["aten::conv1d"] == {"forward"}
    assert phases["aten::tanh"] <= {"forward", "loss"}
    assert phases["aten::mse_loss"] == {"loss"}
    assert phases["aten::tanh_backward"] == {"backward"}
    assert "optimizer" in phases["aten::add_"] <= {"optimizer", "forward", "backward"}
    assert len(profile.steps) == 3
    assert profile.phases["total_ms"].sum() == pytest.approx(profile.wall_ms)


@pytest.mark.parametrize("late_start", [False, True])
@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("slow", [0, 2])
def test_ranks_keep_their_clock_and_the_one_waited_for_is_slowest(
    tmp_path, slow, on_gpu, late_start
):
    for rank in range(3):
        arrives = 9000 if rank == slow else 1000
        start = arrives - 1000 if late_start else 0
        # Those that waited also end a little later.
        length = 10_000 - arrives + (0 if rank == slow else 20)
        collective = (
            event("ncclDevKernel_AllReduce", arrives, length, "kernel", tid=7, pid=0)
            if on_gpu
            else label("gloo:all_reduce", arrives, length, tid=2)
        )
        events = [event("aten::mm", start, arrives - start), collective]
        events = [{**one, "ts": one["ts"] - rank * 10**6} for one in events]
        fields = {"distributedInfo": {"rank": rank}, "baseTimeNanoseconds": rank * 10**9}
        written(tmp_path / f"{rank}.json", events, **fields)
    profile = dl.load(tmp_path)
    collectives = profile.events[profile.events["name"] != "aten::mm"]
    ends = collectives["start_ms"] + collectives["total_ms"]
    assert ends.tolist() == pytest.approx([10] * 3, abs=0.021)
    assert profile.stats.slowest_rank == slow
    assert profile.wall_ms == pytest.approx(10.02) == profile.phases["total_ms"].sum()


def test_traces_of_different_days_each_start_at_zero(tmp_path):
    for rank in range(2):
        events = [event("aten::mm", rank * 10**11, 1000 + rank)]
        written(tmp_path / f"{rank}.json", events, distributedInfo={"rank": rank})
    profile = dl.load(tmp_path)
    assert (profile.events["start_ms"].tolist(), profile.wall_ms) == ([0, 0], 1.001)
    assert "share no clock" in profile.notes[-1]
