import math

import pytest
import torch
from pytest import approx
from torch import nn

import dlprof_jupyter as dl
from benchmarks.scale_out import cells_left_out
from dlprof_jupyter.api.distributed import Scaling
from dlprof_jupyter.distributed import scaling
from dlprof_jupyter.distributed.layouts import Layout, cpus_of, layouts_for
from dlprof_jupyter.distributed.on_ranks import Measured
from dlprof_jupyter.machine.memory import free_bytes
from dlprof_jupyter.machine.topology import Topology

MACHINE = Topology.uniform(6, sockets=2, siblings=2)


def summary(times, reasons=(), spread=0.0):
    results = {
        Layout(*layout): [Measured([ms - spread, ms, ms + spread], 32, 0.0, 10, 1)] * layout[0]
        for layout, ms in times.items()
    }
    return Scaling._from(scaling.summarise(results, dict(reasons), MACHINE))


def test_no_layout_crosses_a_socket_or_shares_a_core():
    layouts = layouts_for(MACHINE)
    assert {(2, 6), (4, 3), (12, 1), (1, 1)} <= set(layouts)
    for layout in layouts:
        ranks = cpus_of(layout, MACHINE)
        assert all(len({cpu // 6 for cpu in cpus}) == 1 for cpus in ranks)
        assert len({cpu % 12 for cpus in ranks for cpu in cpus}) == layout.ranks * layout.threads
    assert cpus_of(Layout(1, 12), MACHINE) is cpus_of(Layout(3, 4), MACHINE) is None
    assert cpus_of(Layout(4, 1), Topology.uniform(8, quota=3)) is None


def test_a_containers_limit_bounds_free_memory(tmp_path):
    group = tmp_path / "sys/fs/cgroup"
    group.mkdir(parents=True)
    for name, text in {"max": "1000", "current": "700", "stat": "inactive_file 50"}.items():
        (group / f"memory.{name}").write_text(text)
    assert free_bytes(tmp_path) == 350


def test_a_layout_beyond_memory_is_not_started(monkeypatch):
    started = []

    def run(function, arguments, cpus, timeout):
        started.append(len(cpus))
        return [Measured([10.0], 32, 0.0, 9 * 10**8, 10**8)] * len(cpus)

    monkeypatch.setattr(scaling, "run_on_ranks", run)
    monkeypatch.setattr(scaling, "read_topology", lambda: MACHINE)
    monkeypatch.setattr(scaling, "free_bytes", lambda: 3 * 10**9)
    result = dl.scale(print, nn.Linear(2, 2), layouts=[(4, 1), (2, 1), (1, 1)])
    assert started == [1, 2]
    assert "4 × 1 did not run. It needs about 4.0 GB" in repr(result)


def test_throughput_and_efficiency():
    result = summary({(1, 1): 100, (1, 3): 50, (2, 1): 125, (2, 3): 80})
    assert list(result.table["throughput"]) == approx([1, 2, 1.6, 2.5])
    assert list(result.table["weak_efficiency"]) == approx([1, 1, 0.8, 0.625])
    # Half the batch saves half of one rank's time, and the exchange stays.
    assert list(result.table["strong_efficiency"]) == approx([1, 2 / 3, 100 / 150, 100 / 55 / 6])
    assert list(result.table["strong_basis"]) == ["measured"] * 2 + ["projected"] * 2
    assert (result.ranks, result.threads, result.notes) == (2, 3, [])
    assert result.command().startswith("OMP_NUM_THREADS=3 torchrun --standalone --nproc-per-node=2")
    assert "0) c=0,1,2;; 1) c=6,7,8;;" in result.command()


def test_a_lead_within_the_noise_is_called_that():
    result = summary({(1, 1): 100, (2, 1): 190}, spread=8)
    assert result.notes == ["There is no clear difference from 1 × 1."]
    assert "within the noise" in repr(result) and "1.05× that" not in repr(result)


def test_a_projection_agrees_with_what_ran_even_if_threads_hurt():
    result = summary({(1, 1): 100, (1, 2): 300, (2, 1): 120})
    assert [result.project(n) for n in (1, 2, 4)] == approx([100, 120, 130])
    for ranks in (1, 2):
        with pytest.raises(dl.DlprofError, match="cost of other counts is unknown"):
            summary({(ranks, 1): 100}).project(4)


def test_the_published_table_with_an_inner_cell_left_out():
    inner = cells_left_out().query("inner")
    assert len(inner) == 8 and inner["error"].abs().max() < 10


def test_more_ranks_stop_helping_when_the_batch_costs_epochs():
    result = summary({(1, 1): 100, (2, 1): 120})
    plan = result.time_to_train({32: 10, 256: 10, 1024: 80}, samples=25_600, most_ranks=256)
    table = plan.table.set_index("ranks")
    assert table["total_ms"][1] == approx(10 * 800 * 100)
    assert (plan.ranks, plan.local_batch) == (64, 4)
    assert plan.total_ms == approx(10 * 100 * (100 / 8 + 40 * 63 / 64))
    assert table["total_ms"][128] > plan.total_ms and table["global_batch"].max() <= 1024
    assert "stop helping" in repr(plan) and "up to 2 ranks" in repr(plan)


def test_without_points_nothing_is_assumed():
    plan = summary({(1, 1): 100, (2, 1): 120}).time_to_train()
    assert plan.ranks is None and math.isnan(plan.total_ms) and plan.table["epochs"].isna().all()
    assert "nothing is recommended" in repr(plan)


@pytest.mark.parametrize(
    ("points", "samples", "words"),
    [
        ([1, 2], 9, "must map"),
        ({32: -1}, 9, "Epochs must"),
        ({32: 1}, None, "size of the training set"),
        ({10**9: 1}, 9, "No global batch"),
    ],
)
def test_bad_points(points, samples, words):
    with pytest.raises(dl.DlprofError, match=words):
        summary({(1, 1): 100, (2, 1): 120}).time_to_train(points, samples=samples)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layouts": [(10**6, 1)]}, "do not fit"),
        ({"layouts": (1, 1)}, "pairs"),
        ({"layouts": [(0, 1)]}, "ranks must"),
        ({"budget": 0}, "budget must"),
        ({"resize": 3}, "resize must"),
        ({"model": "first"}, "not a str"),
        ({}, "uses first and second"),
    ],
)
def test_bad_arguments_name_their_cause(options, words):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    with pytest.raises(dl.DlprofError, match=words):
        dl.scale(lambda: first(second(torch.ones(2))), **options)
