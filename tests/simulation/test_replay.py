"""The replay against an executor that knows what a changed run really takes."""

import random

import pytest
from pytest import approx

import dlprof_jupyter as dl

from support.files import event
from support.gpu_executor import Executor

STEPS = 8


def autograd_thread(gpu, _):
    for thread in (1, 2, 1):
        gpu.thread = thread
        gpu.python(60)
        gpu.launch("a", 900)
        gpu.launch("b", 200)
        gpu.sync(7)


def two_streams(gpu, _):
    gpu.launch("b", 500)
    gpu.record("fork")
    gpu.wait("fork", 20)
    gpu.launch("a", 1000, stream=20)
    gpu.record("join", 20)
    gpu.launch("b", 1500)
    gpu.wait("join")
    gpu.launch("b", 700)
    gpu.sync(7)


def side_stream_left_running(gpu, _):
    gpu.launch("b", 900, stream=20)
    gpu.launch("a", 1500)
    gpu.copy(20)
    gpu.python(400)


def two_devices(gpu, _):
    gpu.launch("a", 2000, device=1)
    gpu.launch("b", 1500)
    gpu.sync()


def spill_over(gpu, _):
    gpu.python(1500)
    gpu.copy(100)
    for _ in range(10):
        gpu.launch("a", 250)


def one_step_ahead(gpu, step):
    gpu.launch("a", 2000)
    gpu.record(step)
    gpu.python(700)
    gpu.sync(mark=step - 1)


def graph(gpu, _):
    gpu.launch("a", *[15] * 200, call="GraphLaunch")
    gpu.launch("b", 100)
    gpu.sync()


def full_queue(gpu, _):
    for _ in range(40):
        gpu.launch("a", 150)
        gpu.launch("b", 50)


def unseen_launches(gpu, _):
    gpu.python(500)
    for _ in range(10):
        gpu.launch("a", 200, seen=False)
        gpu.launch("b", 40)
    gpu.sync()


def never_waits(gpu, _):
    for _ in range(20):
        gpu.launch("a", 15)


def one_slow_launch(gpu, _):
    gpu.python(3000)
    gpu.copy(20)
    for _ in range(60):
        gpu.launch("a", 40)
    gpu.launch("b", 10, stall=200)


def loader_thread(gpu, _):
    for offset in range(10, 400, 50):
        gpu.events.append(event("aten::stack", gpu.now + offset, 40, tid=3))
    for _ in range(20):
        gpu.launch("a", 200)
    gpu.sync()


SCRIPTS = [
    *(autograd_thread, two_streams, side_stream_left_running, two_devices, spill_over),
    *(one_step_ahead, graph, full_queue, unseen_launches, never_waits, loader_thread),
    one_slow_launch,
]


def pace(script, **options):
    """Of a long run, in which the device is not left behind."""
    short, long = (Executor(**options).run(script, steps) for steps in (10, 20))
    return (max(long.now, *long.free.values()) - max(short.now, *short.free.values())) / 10_000


@pytest.mark.parametrize(("stated", "prefix"), [(True, "cuda"), (False, "hip"), (False, "cu")])
@pytest.mark.parametrize("script", SCRIPTS)
def test_what_ifs_give_what_the_changed_run_takes(tmp_path, script, stated, prefix):
    queue = 32 if script is full_queue else 1024
    run = Executor(queue=queue, stated=stated, prefix=prefix).run(script, STEPS)
    profile = dl.load(run.write(tmp_path / "t.json", since_step=2))
    for factor in (4, 0.25):
        result = dl.simulate(profile, faster={"a": factor})
        assert result.unchanged_ms == approx(run.steps[result.step] / 1000)
        assert result.step_ms == approx(pace(script, queue=queue, faster={"a": factor}), rel=0.02)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_lone_step_inherits_work_that_has_no_launch(tmp_path, script):
    run = Executor(queue=32).run(script, 3)
    result = dl.simulate(run.write(tmp_path / "t.json", since_step=2))
    assert result.step_ms == approx(run.steps[2] / 1000) == approx(result.measured_ms)


def random_script(seed):
    def script(gpu, _):
        choose = random.Random(seed)
        for _ in range(60):
            stream, mark, kind = choose.choice((7, 7, 20, 24)), choose.randrange(3), choose.random()
            if kind < 0.6:
                gpu.launch(choose.choice("ab"), choose.choice((3, 40, 400)), stream=stream)
            elif kind < 0.82:
                gpu.record(mark, choose.choice((7, 20, 24)))
                gpu.wait(mark, stream)
                gpu.launch("b", 30, stream=stream)
            elif kind < 0.88:
                gpu.thread = 3 - gpu.thread
            elif kind < 0.94:
                gpu.python(choose.choice((30, 500)))
            else:
                choose.choice((gpu.sync, lambda stream: gpu.copy(20, stream)))(stream)
        gpu.thread = 1
        gpu.sync()

    return script


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("stated", "tolerance"), [(True, 0.02), (False, 0.2)])
def test_random_scripts(tmp_path, seed, stated, tolerance):
    script = random_script(seed)
    profile = dl.load(Executor(stated=stated).run(script, 3).write(tmp_path / "t.json"))
    for factor in (2, 0.5):
        result = dl.simulate(profile, faster={"a": factor})
        assert result.unchanged_ms == approx(result.measured_ms)
        assert result.step_ms == approx(pace(script, faster={"a": factor}), rel=tolerance)


def test_a_host_that_runs_ahead_does_not_hide_a_gain(tmp_path):
    run = Executor().run(lambda gpu, _: gpu.launch("a", 5000), 3)
    result = dl.simulate(run.write(tmp_path / "t.json"), faster={"a": 2})
    assert result.unchanged_ms == approx(run.steps[1] / 1000)
    assert result.speedup == approx(2, rel=0.01)
    assert "5.00 ms, and 2.50 ms with the changes" in result.notes[-1]


@pytest.mark.parametrize("seed", range(20))
def test_a_damaged_trace_still_gives_its_step(tmp_path, seed):
    """Events go missing, overlap and change threads, and the device's clock is off."""
    choose = random.Random(seed)
    run = Executor(stated=seed % 2).run(random_script(seed), 3)
    skew, kept = choose.choice((0, -40, 300, -3000)), []
    for one in run.events:
        if not one["name"].startswith("ProfilerStep"):
            if choose.random() < 0.1:
                continue
            one["ts"] += choose.choice((0, 0, 0, -8, 8)) + (0 if one["pid"] else skew)
            one["dur"] *= choose.choice((1, 1, 1, 1, 0, 3))
            one["tid"] = 9 if choose.random() < 0.03 else one["tid"]
        kept.append(one)
    run.events = kept
    profile = dl.load(run.write(tmp_path / "t.json", since_step=seed % 3))
    result = dl.simulate(profile)
    assert result.step_ms == approx(result.measured_ms)
    assert 0 <= result.active_ms <= result.step_ms
    assert result.critical_path["total_ms"].sum() <= result.step_ms * (1 + 1e-9)


def test_a_trace_without_steps_is_played_whole(tmp_path):
    run = Executor()
    run.launch("a", 4000)
    result = dl.simulate(run.write(tmp_path / "t.json"), faster={"a": 2})
    assert (result.unchanged_ms, result.step_ms) == approx((4.012, 2.012))
