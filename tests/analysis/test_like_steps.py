"""Comparisons of runs whose steps differ, with planted times."""

from dataclasses import replace

import pytest

import dlprof_jupyter as dl
from dlprof_jupyter.cli import main

from support.findings import op, planted


def epoch(batch, steps, sample_ms=1.0, knows="samples shapes", passes=1):
    """A step costs 10 ms, and then so much for each sample."""
    size = batch * passes
    ms = 10 + sample_ms * size
    rows = [
        {"step": n, "start_ms": n * ms, "total_ms": ms, "kind": "train", "samples": size}
        for n in range(steps)
    ]
    shapes = f"[[{batch}, 8], [8, 8]]" if "shapes" in knows else None
    profile = planted(
        ops=[op("aten::mm", steps * (ms - 5), calls=steps * passes, shapes=shapes)],
        phases={"forward": steps * (ms - 5), "optimizer": steps * 5},
        stats={"step_p50_ms": ms},
        steps=rows if "samples" in knows else [{**row, "samples": None} for row in rows],
    )
    return replace(profile, wall_ms=steps * ms)


def status(tmp_path, a, b):
    a.save(tmp_path / "a.dlprof")
    b.save(tmp_path / "b.dlprof")
    return main(["diff", f"{tmp_path}/a.dlprof", f"{tmp_path}/b.dlprof", "--fail-above", "20"])


@pytest.mark.parametrize("knows", ["samples shapes", "samples", "shapes", ""])
@pytest.mark.parametrize("larger", [{"batch": 32}, {"batch": 2, "passes": 16}])
def test_the_same_samples_in_larger_steps(tmp_path, knows, larger):
    small, large = epoch(2, 64, knows=knows), epoch(steps=4, knows=knows, **larger)
    comparison = dl.compare(small, large)
    assert (comparison.basis, comparison.a_ms, comparison.b_ms) == ("run", 768, 168)
    assert (comparison.table["difference_ms"] < 0).all()
    assert (comparison.a_median_ms, comparison.b_median_ms) == (12, 42)
    for words in ("78% less", "768 ms", "168 ms", "64 steps", "4 steps"):
        assert words in repr(comparison)
    assert "longer:" not in repr(comparison)
    assert (status(tmp_path, small, large), status(tmp_path, large, small)) == (0, 1)


def test_other_batches_and_more_samples_are_compared_per_sample(tmp_path):
    small, large = epoch(2, 10), epoch(40, 10)
    comparison = dl.compare(small, large)
    assert (comparison.basis, comparison.a_ms, comparison.b_ms) == ("sample", 6, 1.25)
    assert (comparison.table["difference_ms"] < 0).all()
    for words in ("per sample", "wall time 120 ms", "wall time 500 ms", "10 steps", "400 samples"):
        assert words in " ".join(repr(comparison).split())
    assert (status(tmp_path, small, large), status(tmp_path, large, small)) == (0, 1)


@pytest.mark.parametrize("knows", ["samples shapes", "samples", "shapes"])
def test_a_shorter_run_does_not_hide_slower_steps(tmp_path, knows):
    before, after = epoch(10, 50, knows=knows), epoch(10, 5, sample_ms=2, knows=knows)
    comparison = dl.compare(before, after)
    assert (comparison.basis, comparison.a_ms, comparison.b_ms) == ("step", 20, 30)
    assert status(tmp_path, before, after) == 1


def test_a_short_last_batch_leaves_steps_alike():
    ragged = epoch(32, 20)
    ragged.steps.loc[19, "samples"] = 4
    assert dl.compare(ragged, epoch(32, 10)).basis == "step"
