import json
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from pytest import approx
from torch import distributed, nn

import dlprof_jupyter as dl
from dlprof_jupyter.distributed import scaling
from dlprof_jupyter.simulation.balance import balance_of
from dlprof_jupyter.simulation.simulating import critical_path_of
from dlprof_jupyter.views.blocks import Chart, ViewOptions
from dlprof_jupyter.views.report_tabs import build_report

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("two_cores"),
    pytest.mark.skipif(sys.platform != "linux", reason="ranks are pinned only on Linux"),
]


def training(after=lambda model, batch: None):
    layers = nn.Linear(64, 600), nn.ReLU(), nn.Linear(600, 600), nn.ReLU(), nn.Linear(600, 4)
    model, sizes = nn.Sequential(*layers), [32]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        model(torch.randn(sizes[-1], 64)).square().mean().backward()
        optimizer.step()
        after(model, sizes[-1])

    return step, model, lambda size: sizes.append(size)


@pytest.fixture(autouse=True)
def ranks_may_write(tmp_path, monkeypatch):
    """A cache is the one place where what a rank writes can be seen."""
    monkeypatch.setenv("DLPROF_CACHE", str(tmp_path))


@pytest.fixture(scope="module")
def scaled(two_cores, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")

    def describe(model, batch):
        facts = {
            "cpus": sorted(os.sched_getaffinity(0)),
            "threads": torch.get_num_threads(),
            "weights": model[0].weight.sum().item(),
            "drawn": torch.rand(1).item(),
            "batch": batch,
        }
        name = f"{distributed.get_rank()} of {distributed.get_world_size()}"
        (folder / name).write_text(json.dumps(facts))

    step, model, resize = training(describe)
    before = model[0].weight.clone(), torch.get_rng_state()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scaling, "_MOST_SECONDS", 0.3)
        patch.setenv("DLPROF_CACHE", str(folder))
        result = dl.scale(step, layouts=[(1, 1), (2, 1)], resize=resize)
    assert all(map(torch.equal, before, (model[0].weight, torch.get_rng_state())))
    assert model[0].weight.grad is None
    return result, {path.name: json.loads(path.read_text()) for path in folder.glob("* of *")}


def test_ranks_are_pinned_apart_and_train_one_model_on_different_data(scaled):
    first, second = (scaled[1][f"{rank} of 2"] for rank in (0, 1))
    assert len({*first["cpus"], *second["cpus"]}) == 2 and len(first["cpus"]) == 1
    assert first["threads"] == second["threads"] == 1
    assert first["weights"] == second["weights"] and first["drawn"] != second["drawn"]
    assert (scaled[1]["0 of 1"]["batch"], first["batch"]) == (32, 16)


def test_the_table_and_the_view(scaled):
    result = scaled[0]
    one, two = result.table.itertuples()
    assert (result.batch, one.throughput, two.strong_basis) == (32, approx(1), "measured")
    assert two.throughput == approx(2 * one.step_ms / two.step_ms)
    charts = [one.title for one in build_report("scale", ViewOptions()) if isinstance(one, Chart)]
    assert charts == ["Throughput", "One step on each rank", "Critical path"]


def test_the_critical_path_is_as_long_as_the_step_above_it(scaled):
    step, path = critical_path_of(scaled[0].profile)
    steps = balance_of(scaled[0].profile, step)["step_ms"]
    assert 0.9 * steps.min() < (path["start_ms"] + path["total_ms"]).max() < 1.1 * steps.max()
    assert "Measured, in one step" in str(build_report("scale", ViewOptions()))


def test_the_predicted_buckets_are_those_that_ddp_sends(scaled):
    real = dl.simulate(scaled[0].profile).network._samples
    step = training()[0]
    with dl.record(full=True) as recording:
        for _ in range(3):
            step()
    # At 1 MB/s, a thousand bytes take a millisecond.
    path = dl.simulate(recording.profile, ranks=2, network=1e-3).timeline
    sent = 1000 * path.query("lane == 'gloo'")["total_ms"].sum()
    assert sent == approx(sum({size for _, size, _ in real})) == 4 * 402_004


def with_a_child(folder, then):
    """A step that starts a process of its own, and writes down every process involved."""

    def after(*_):
        rank = distributed.get_rank()
        child = subprocess.Popen(["sleep", "600"])
        (folder / f"{rank}.partial").write_text(f"{os.getppid()} {os.getpid()} {child.pid}")
        (folder / f"{rank}.partial").rename(folder / f"{rank}.pids")
        distributed.barrier()
        then(rank)

    return training(after)[0]


def survivors(folder):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = [int(pid) for path in folder.glob("*.pids") for pid in path.read_text().split()]
    for _ in range(100):
        if pids := list(filter(is_alive, pids)):
            time.sleep(0.1)
    return pids


@pytest.mark.parametrize(
    ("fail", "words"),
    [
        (lambda: 1 / 0, "Rank 1 failed: ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Rank 1 was ended by SIGKILL"),
    ],
)
def test_a_failing_rank_gives_its_own_error(tmp_path, fail, words):
    with pytest.raises(dl.DlprofError, match=words):
        dl.scale(with_a_child(tmp_path, lambda rank: rank and fail()), layouts=[(2, 1)])
    assert len(list(tmp_path.glob("*.pids"))) == 2 and survivors(tmp_path) == []


def test_a_hanging_rank_is_stopped_and_says_where_it_was(tmp_path):
    def stuck_here(rank):
        time.sleep(600 * rank)

    for timeout in (10, 60):
        with pytest.raises(dl.DlprofError, match=f"stopped after {timeout} s") as caught:
            dl.scale(with_a_child(tmp_path, stuck_here), layouts=[(2, 1)], timeout=timeout)
        assert survivors(tmp_path) == []
        # A busy machine may not have reached the step within the shorter limit.
        if "stuck_here" in str(caught.value):
            break
    assert "stuck_here" in str(caught.value).partition("Rank 1 was in:")[2]


def test_an_interrupt_leaves_no_process(tmp_path):
    ended = threading.Event()

    def interrupt():
        while not ended.wait(0.1):
            if len(list(tmp_path.glob("*.pids"))) == 2:
                return signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return None

    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            dl.scale(with_a_child(tmp_path, lambda _: time.sleep(600)), layouts=[(2, 1)])
    finally:
        ended.set()
    assert survivors(tmp_path) == []
