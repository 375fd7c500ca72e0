"""The formulas behind projections, on figures worked out by hand."""

from types import SimpleNamespace

import pandas as pd
import pytest

from dlprof_jupyter.analysis.lookups import indices_like, reuse_factors
from dlprof_jupyter.analysis.traffic import dense
from dlprof_jupyter.machine import store
from dlprof_jupyter.projection.best_case import _step_ms
from dlprof_jupyter.projection.fusion import LayerCost, fusion_times, recomputation
from dlprof_jupyter.projection.operator_rows import Unit
from dlprof_jupyter.projection.prediction.interpolation import ReplayInterpolator
from dlprof_jupyter.projection.prediction.kernel_times import _grows_in_proportion
from dlprof_jupyter.projection.replay.calls import Call, Replay
from dlprof_jupyter.projection.roofline import Ceilings, Level

PEAK, BANDWIDTH = 537.6e9, 34.7e9


def convolution(side, sources, results, size, depthwise=False):
    weights = results * size**2 * (1 if depthwise else sources)
    return LayerCost(2 * side**2 * weights, 4 * (side**2 * (sources + results) + weights))


@pytest.mark.parametrize(
    ("side", "channels", "results", "ceiling"),
    [(112, 32, 64, 1.67), (56, 144, 24, 2.70), (7, 1024, 1024, 1.06)],
)
def test_the_ceiling_of_a_depthwise_pair(side, channels, results, ceiling):
    pair = [convolution(side, channels, channels, 3, True), convolution(side, channels, results, 1)]
    apart, fused = fusion_times(pair, 2 * 4 * side**2 * channels, PEAK, BANDWIDTH)
    assert apart / fused == pytest.approx(ceiling, abs=0.005)


def test_two_compute_bound_layers_gain_nothing_and_lose_to_overlap():
    pair, saved = [convolution(56, 64, 64, 3)] * 2, 2 * 4 * 56**2 * 64
    apart, fused = fusion_times(pair, saved, PEAK, BANDWIDTH)
    assert apart == pytest.approx(fused)
    assert (recomputation(8, 3, 1), recomputation(8, 1, 2)) == (100 / 64, 1)
    assert fusion_times(pair, saved, PEAK, BANDWIDTH, 1.5)[1] == pytest.approx(1.25 * apart)


def test_what_bounds_a_call():
    levels, curve = (
        (Level("L2", 10**6, 1e11), Level("Memory", None, 1e10)),
        ((10**6, 1e11), (10**8, 1e10)),
    )
    roofs = Ceilings(2, {"float32": 1e11, "bfloat16": 4e11}, levels, curve, 0.001)
    assert roofs.floor(1e9, 1e6, "float32") == (10, "compute")
    assert roofs.floor(1e9, 1e6, "bfloat16") == (2.5, "compute")
    assert roofs.floor(1e9, 1e9, "float32") == (pytest.approx(100), "memory")
    assert roofs.floor(10, 40, "float32") == (0.001, "overhead")


def product(rows, inner=64):
    return Call("mm", "default", (dense((rows, inner)), dense((inner, 32))))


def test_a_batch_between_two_replays_is_modelled_and_another_layer_is_not():
    models = ReplayInterpolator({product(n): Replay(0, 1 + n / 10) for n in (16, 48)})
    assert models.estimate(product(24)).typical_ms == pytest.approx(3.4)
    assert models.estimate(product(24, inner=100)) is None
    assert models.estimate(product(2)) is models.estimate(product(4800)) is None


def test_reuse_factors_and_indices_that_have_them():
    factors = reuse_factors([5, 5, 5, 7, 9, 9])
    assert factors == pytest.approx([1 / 3] * 3 + [0] * 14)
    indices = indices_like(factors, 300, 600, 10**6)
    assert len(indices) == 600
    assert reuse_factors(indices) == pytest.approx(factors, abs=0.01)


def test_a_damaged_or_unwritable_store_acts_as_an_empty_one(monkeypatch, tmp_path):
    monkeypatch.setenv("DLPROF_CACHE", str(tmp_path))
    store.remember("scope", {b"key": b"value"}, 60)
    store.remember("scope", {b"old": b"value"}, -1)
    assert store.recall("scope") == {b"key": b"value"}
    (file,) = tmp_path.iterdir()
    file.write_bytes(b"not a database" * 100)
    assert store.recall("scope") == {}
    file.write_text("")
    monkeypatch.setenv("DLPROF_CACHE", str(file / "inside a file"))
    store.remember("scope", {b"key": b"value"}, 60)
    assert store.recall("scope") == {}


def test_a_doubtful_measurement_does_not_replace_a_sound_one(monkeypatch, tmp_path):
    monkeypatch.setenv("DLPROF_CACHE", str(tmp_path))
    for value, seconds, kept in [(b"a", 60, b"a"), (b"b", 600, b"b"), (b"c", 60, b"b")]:
        store.remember("scope", {b"key": value}, seconds)
        assert store.recall("scope") == {b"key": kept}


def square(n):
    return Call("mm", "default", (dense((n, n)), dense((n, n))))


def test_a_width_between_two_replays_follows_their_power():
    models = ReplayInterpolator({square(n): Replay(0, n**3) for n in (8, 32)})
    assert models.estimate(square(16)).typical_ms == pytest.approx(16**3)


def test_only_what_grows_in_proportion_is_carried_far_beyond_a_replay():
    def far(known, wanted):
        models = ReplayInterpolator({known: Replay(0, 1)})
        return _grows_in_proportion(models.estimate(wanted, True), list(wanted.tensors()))

    assert far(product(16), product(1600)) and not far(square(16), square(1600))


def test_the_bytes_of_lists_and_out_arguments():
    tensors = (dense([1000]),) * 10
    assert Call("_foreach_mul_", "Scalar", (tensors, 2)).traffic(()).total == 80_000
    assert Call("_fused_sgd_", "default", (tensors,) * 3).traffic(()).total == 200_000
    summed = Call("sum", "IntList_out", (dense([1000, 10]), (0,), False, None, dense([10])))
    assert summed.traffic(()).total == 40_040


@pytest.mark.parametrize(("recorded", "ms"), [(False, 1.5), (True, 1.3)])
def test_neither_set_up_nor_recording_counts_in_a_predicted_step(recorded, ms):
    def unit(name, calls, each_ms):
        row = SimpleNamespace(name=name, module="", phase="", calls=calls, total_ms=calls * each_ms)
        return Unit(SimpleNamespace(row=row), None, Replay(each_ms, each_ms))

    steps = pd.DataFrame({"total_ms": [1.0] * 20, "kind": "train", "warmup": False})
    stats = SimpleNamespace(step_p50_ms=1.0, slowdown=1.25, slowdown_measured=False)
    profile = SimpleNamespace(steps=steps.assign(recorded=recorded), stats=stats, source="run")
    units = [unit("setup", 1, 1000), unit("layer", 20, 0.5)]
    assert _step_ms(profile, units, [Replay(2000, 2000), Replay(1, 1)]) == pytest.approx(ms)
