import subprocess
import sys

import pytest
from msgspec import structs
from pytest import approx

import dlprof_jupyter as dl
from dlprof_jupyter.views.blocks import ViewOptions
from dlprof_jupyter.views.catalogue import build, encoded
from dlprof_jupyter.views.report_tabs import build_report

from support.gpu_steps import (
    BEFORE,
    GAP,
    HOST_US,
    LAUNCH,
    all_reduce,
    gradient,
    pointwise,
    product,
    write,
)

FIRST_LAUNCH = (GAP + BEFORE + LAUNCH) / 1000


@pytest.fixture
def traced(tmp_path):
    def load(*ranks, **options):
        numbers = range(len(ranks)) if len(ranks) > 1 else [None]
        paths = [write(tmp_path / f"{n}.json", ranks[n or 0], rank=n, **options) for n in numbers]
        return dl.load(paths)

    return load


def idle_of(result):
    return dict(result.idle.itertuples(index=False))


def test_long_kernels_set_the_pace(traced):
    result = dl.simulate(traced([product(1000)] * 4))
    assert result.step_ms == approx(FIRST_LAUNCH + 4.003) == approx(result.measured_ms)
    assert result.active_ms == approx(4)
    assert idle_of(result) == approx({"host overhead": FIRST_LAUNCH, "gaps between kernels": 0.003})
    path = result.critical_path.groupby("cause")["total_ms"].sum()
    assert path.to_dict() == approx({"compute": 4, "host overhead": FIRST_LAUNCH})
    gap = result.critical_path.iloc[0]
    assert (gap["name"], gap["total_ms"]) == ("before aten::mm", approx(GAP / 1000))
    assert [result.overheads[name] for name in ("T2", "T3")] == approx([0.004, 0.003])


def test_short_kernels_leave_the_pace_to_the_host(traced):
    profile = traced([product(2)] * 50)
    result = dl.simulate(profile)
    assert result.step_ms == approx((50 * HOST_US + 1) / 1000)
    assert result.kernel_sum_ms == approx(0.1)
    assert dl.simulate(profile, faster={"aten::mm": 2}).speedup == approx(1)


@pytest.mark.parametrize(("steps", "step"), [(3, 1), (1, 0)])
def test_a_step_keeps_its_own_host_times_unless_others_are_asked_for(traced, steps, step):
    usual, stalled = (traced([product(2)] * 20, steps=steps, gaps={step: us}) for us in (GAP, 500))
    own = dl.simulate(stalled, step=step)
    assert own.step_ms == approx(own.measured_ms) == approx(10.241)
    first, second = (dl.simulate(one, step=step, overheads="shared") for one in (usual, stalled))
    assert first.step_ms == approx(second.step_ms)


def test_the_default_step_is_one_of_the_usual_length(traced):
    profile = traced([product(2)] * 20, steps=5, gaps={2: 500, 4: 90})
    assert dl.simulate(profile).measured_ms == approx(0.441)


def test_overheads_can_come_from_another_trace(traced):
    slow_host = traced([product(2)] * 20, gaps=dict.fromkeys(range(3), 100))
    result = dl.simulate(traced([product(2)] * 20, steps=1), overheads=[slow_host])
    assert result.step_ms == approx(slow_host.steps["total_ms"][0], rel=0.05)


def test_ranks_meet_at_a_collective(traced):
    # The early rank's collective holds its wait for the late one.
    profile = traced([product(1000), all_reduce(2500)], [product(3000), all_reduce(500)])
    result = dl.simulate(profile)
    assert result.step_ms == approx(FIRST_LAUNCH + 3.501)
    path = result.critical_path.query("cause == 'compute'")
    assert path[["rank", "total_ms"]].to_numpy().tolist() == [[1, approx(3)]]
    assert idle_of(result)["communication"] == approx(0.5)
    assert dl.simulate(profile, bandwidth_scale=2).step_ms == approx(FIRST_LAUNCH + 3.251)
    assert dl.simulate(profile, ranks=4).step_ms == approx(FIRST_LAUNCH + 3.751)
    assert result.network.ms("all_reduce", 4 << 20) == approx(0.5)
    verdict = build(profile, "ranks", ViewOptions())[0].text
    assert "Rank 1 is the straggler: the others spend 2.00 ms" in verdict
    assert verdict in repr(result)
    assert list(result.by_rank["exposed_ms"]) == approx([2.5, 0.5])


def test_communication_behind_computing_is_hidden(traced):
    step = [product(1000), all_reduce(800), product(500)]
    profile = traced(step, step)
    assert dl.simulate(profile).step_ms == approx(FIRST_LAUNCH + 1.801)
    verdict, table, *_ = build(profile, "ranks", ViewOptions())
    assert "No rank is clearly behind" in verdict.text
    cells = dict(zip((one.title for one in table.columns), table.rows[0].cells, strict=True))
    figures = [cells[title][0] for title in ("Compute", "Exposed", "Hidden")]
    assert figures == approx([1.5, 0.3, 0.5])


def test_ranks_that_disagree_on_their_collectives_are_played_alone(traced):
    result = dl.simulate(traced([product(10), all_reduce(5)], [product(10)]))
    assert result.step_ms == approx(result.measured_ms)
    assert "each is played alone" in result.notes[-1]


def test_a_lone_gpu_gains_the_exchange_of_its_gradients(traced):
    profile = traced([product(1000), gradient(1000, 1000), pointwise("aten::add_", 100)])
    result = dl.simulate(profile, ranks=4, network=2)
    # A ring sends 1.5 times the 4 MB, at 2 GB/s, and the update waits for it.
    assert result.step_ms - result.unchanged_ms == approx(3, abs=0.01)
    assert "only by its bandwidth" in result.notes[-1]


def test_operators_made_faster_or_fused(traced):
    profile = traced([product(1000), pointwise("aten::add", 300), pointwise("aten::relu", 200)])
    faster = dl.simulate(profile, faster={"aten::mm": 4})
    assert faster.unchanged_ms - faster.step_ms == approx(0.75)
    fused = dl.simulate(profile, fuse=[("aten::add", "aten::relu")])
    assert fused.unchanged_ms - fused.step_ms == approx(0.201)
    assert "aten::add + aten::relu fused" in repr(fused)


def test_kernels_follow_their_shapes(traced):
    def step(scale):
        return [product(100 + 2 * rows * scale, rows * scale) for rows in (64, 128, 512, 2048)]

    profile, doubled = traced(step(1)), traced(step(2))
    wanted = doubled.steps["total_ms"][1]
    assert dl.simulate(profile, batch_scale=2).step_ms == approx(wanted, rel=0.01)
    modelled = dl.simulate(profile, kernels="modelled")
    assert modelled.step_ms == approx(modelled.measured_ms, rel=0.01)
    assert "100% of the kernel time" in modelled.notes[-1]


def test_shapes_of_equal_work_grow_in_proportion(traced):
    turned = {"name": "aten::mm", "us": 1000, "shapes": [[256, 64], [64, 256]]}
    result = dl.simulate(traced([product(1000), turned]), batch_scale=2)
    assert result.kernel_sum_ms == approx(4)


def test_a_poor_fit_does_not_stop_a_long_kernel_from_growing(traced):
    wrappers = [{**product(2, rows), "name": "aten::linear"} for rows in (64, 256, 1024)]
    result = dl.simulate(traced([*wrappers, product(5000)]), batch_scale=2)
    assert result.kernel_sum_ms == approx(10, rel=0.02)


def test_a_modelled_kernel_ignores_its_own_time(traced):
    others = [product(2 * rows, rows) for rows in (64, 128, 512)]

    def last_kernel(us):
        result = dl.simulate(traced([*others, product(us, 256)]), kernels="modelled")
        return result.timeline.query("cause == 'compute'")["total_ms"].iloc[-1]

    assert last_kernel(9000) == approx(0.512, rel=0.01) == last_kernel(512)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"step": 9}, "one of \\[0, 1, 2\\]"),
        ({"kernels": "guessed"}, "'measured' or 'modelled'"),
        ({"overheads": "own"}, "'auto', 'shared'"),
        ({"batch_scale": float("nan")}, "batch_scale must be a positive"),
        ({"ranks": 1.5}, "ranks must be a whole"),
        ({"ranks": 2}, "needs network="),
        ({"ranks": 2, "network": 1}, "sizes of the gradients"),
        ({"network": "fast"}, "GB/s"),
        ({"bandwidth_scale": 2}, "makes none"),
        ({"faster": {"aten::mmm": 2}}, "nearest are aten::mm"),
        ({"faster": {"aten::mm": 0}}, "must be a positive"),
        ({"faster": ["aten::mm"]}, "must map names"),
        ({"fuse": "aten::mm"}, "runs of names"),
        ({"fuse": [("aten::mm", "aten::relu")]}, "never calls these"),
    ],
)
def test_bad_arguments_name_their_cause(traced, options, words):
    with pytest.raises(dl.DlprofError, match=words):
        dl.simulate(traced([product(10)]), **options)


def test_names_from_a_trace_stay_text(traced):
    result = dl.simulate(traced([pointwise("<img src=x>", 100)]))
    assert "&lt;img src=x&gt;" in result._repr_html_() and "<img" not in result._repr_html_()
    assert "Critical path" in str(encoded(build_report("simulation", ViewOptions())))


@pytest.mark.slow
def test_the_simulator_needs_no_torch(tmp_path):
    code = "import sys, dlprof_jupyter as dl; sys.modules['torch'] = None\n"
    code += "print(dl.simulate(sys.argv[1]))"
    command = [sys.executable, "-c", code, write(tmp_path / "t.json", [product(1000)])]
    assert "simulates to 1.02 ms" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize("kernel_us", [1, 400])
def test_a_measured_cost_of_recording_is_taken_off_the_host(traced, kernel_us):
    operators = [*[product(1)] * 50, product(kernel_us)]
    unrecorded, profile = traced(operators), traced(operators, gaps=dict.fromkeys(range(3), 32))
    assert "under the profiler only" in repr(dl.simulate(profile, batch_scale=2))
    slowdown = profile.stats.step_p50_ms / unrecorded.stats.step_p50_ms
    profile.stats = structs.replace(profile.stats, slowdown=slowdown, slowdown_measured=True)
    result, truth = (dl.simulate(one, batch_scale=2) for one in (profile, unrecorded))
    assert result.step_ms == approx(truth.step_ms, rel=0.02)
    assert result.kernel_sum_ms == approx(truth.kernel_sum_ms)
    assert "under the profiler only" not in repr(result)
