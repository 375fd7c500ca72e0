import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch

import dlprof_jupyter as dl
from benchmarks.simulated_machines import MACHINES, SHAPES, claims_among_equals, outcomes
from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.machine.topology import Topology
from dlprof_jupyter.threads import process_options
from dlprof_jupyter.threads.climbing import seeds
from dlprof_jupyter.threads.replicas import cost_of
from dlprof_jupyter.threads.report import ProcessOption, tunings
from dlprof_jupyter.trials.candidate import Threads
from dlprof_jupyter.views.blocks import ViewOptions
from dlprof_jupyter.views.catalogue import encoded
from dlprof_jupyter.views.report_tabs import build_report


@pytest.mark.parametrize("machine", MACHINES)
def test_simulated_searches_end_near_the_optimum_on_a_fifth_of_the_trials(machine):
    for shape in SHAPES:
        regrets, shares, _ = zip(*outcomes(MACHINES[machine], shape, 20), strict=True)
        assert statistics.fmean(regrets) < 0.03, shape
        assert max(shares) <= 0.2, shape


@pytest.mark.parametrize("candidates", [2, 30])
def test_equal_candidates_seldom_give_a_winner(candidates):
    assert sum(claims_among_equals(candidates, seed) for seed in range(200)) <= 10


def test_pools_are_searched_only_for_a_scheduled_step():
    machine = Topology.uniform(24, sockets=2)
    assert {one.inter for one in seeds(Threads(48), 3.5, machine, False)} == {None}
    assert {one.inter for one in seeds(Threads(48), 3.5, machine, True)} == {None, 1, 2, 3, 4}
    assert {48, 24, 16} <= {one.intra for one in seeds(Threads(48), 3.5, machine, False)}


def test_serving_costs():
    times = [[10.0] * 98 + [50.0] * 2, [10.0] * 98 + [50.0] * 2]
    assert (cost_of(times, "p50"), cost_of(times, "p99")) == (10, 50)
    assert cost_of([[10.0], [10.0], [20.0]], "throughput") == pytest.approx(4)


@pytest.mark.parametrize(("retried_ms", "wins"), [(8, True), (9.9, False)])
def test_a_process_option_must_win_again_in_new_processes(retried_ms, wins):
    options = [
        ProcessOption("good", "a", {"A": "it's $1"}),
        ProcessOption("worse", "a", {"A": "2"}),
        ProcessOption("broken", "b"),
    ]

    @contextmanager
    def start(option):
        if option and option.name == "broken":
            raise TrialError("crashed")
        is_screening = option in options
        ms = {"good": 8, "worse": 9}[option.name] if is_screening else retried_ms
        yield lambda: ms if option else 10

    found = process_options.try_options(options, lambda: 10, start, Deadline(60))
    assert (found.best.name, found.speedup.wins, bool(found.code)) == ("good", wins, wins)
    if wins:
        script = found.code[0][1] + '; printf %s "$A"'
        assert subprocess.check_output(["sh", "-c", script], text=True) == "it's $1"


def test_the_pasted_line_installs_a_kernel_with_the_settings(tmp_path):
    option = ProcessOption("", "", {"OMP_WAIT_POLICY": "passive", "LD_PRELOAD": "/it's/$a.so"})
    line = process_options.code_for(option)[1][1]
    subprocess.run(["sh", "-c", line], env=os.environ | {"JUPYTER_DATA_DIR": tmp_path}, check=True)
    spec = json.loads((tmp_path / "kernels/dlprof-tuned/kernel.json").read_text())
    assert spec["env"] == option.environment and spec["argv"][0] == sys.executable


@pytest.mark.slow
def test_a_step_too_long_for_the_budget_is_refused():
    with pytest.raises(dl.DlprofError, match=r"One run takes .* raise the budget to about \d+ s"):
        dl.tune(lambda: time.sleep(0.3), budget=1)


@pytest.mark.skipif(sys.platform != "linux", reason="preloading is offered only on Linux")
def test_installed_libraries_are_offered(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "/mine.so")
    (tmp_path / "libjemalloc.so.2").touch()
    inter, library, *rest = process_options.options_here([3], True, [tmp_path])
    assert inter.torch_inter == 3
    assert library.environment == {"LD_PRELOAD": f"{tmp_path}/libjemalloc.so.2:/mine.so"}
    assert {option.group for option in rest} <= {"binding", "waiting"}


@pytest.mark.slow
def test_serving_fills_the_cores_with_replicas(monkeypatch):
    from dlprof_jupyter.threads import tuning

    monkeypatch.setattr(tuning, "read_topology", lambda: Topology.uniform(96, quota=2))
    monkeypatch.setattr(tuning, "seeds", lambda now, *_: [now, Threads(1 if now[0] > 1 else 2)])
    x = torch.ones(8, 8)
    result = dl.tune(lambda: x @ x, budget=0.1, objective="throughput")
    assert result.trials.set_index("intra").replicas[1] == 2
    assert (result.speedup, result.intra) == (1, torch.get_num_threads())
    assert "budget ended" in repr(result) and "Steps a second" in result._repr_html_()
    dl.graph_width(torch.nn.Linear(8, 8), x)
    assert "Settings tried" in str(encoded(build_report("tuning", ViewOptions())))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"budget": 0}, "budget"), ({"objective": "fast"}, "p99"), ({"step": 3}, "function")],
)
def test_bad_arguments(arguments, message):
    before = tunings.latest
    with pytest.raises(dl.DlprofError, match=message):
        dl.tune(**({"step": print} | arguments))
    assert tunings.latest is before
