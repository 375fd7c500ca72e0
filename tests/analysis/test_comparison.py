from dataclasses import replace

import pytest
import torch

import dlprof_jupyter as dl

from support.files import CONV, LOG, line, trace
from support.findings import planted
from support.models import Trainer


def record(steps=4, **options):
    trainer = Trainer(**options)
    trainer.train(1)
    with dl.record() as r:
        trainer.train(steps)
    return r.profile


def row(comparison, level, name, phase):
    return comparison.table.set_index(["level", "name", "phase"]).loc[level, name, phase]


def assert_adds_up(comparison):
    sums = comparison.table.groupby("level")["difference_ms"].sum()
    assert sums.tolist() == pytest.approx([comparison.difference_ms] * len(sums))
    assert comparison.table["difference_ms"].abs().is_monotonic_decreasing


def test_three_times_the_classes():
    comparison = dl.compare(record(classes=100), record(classes=300))
    head = row(comparison, "operator", "aten::addmm", "forward")
    assert "shapes" in head["change"]
    assert "[4096, 100]" in head["detail"].partition("→")[0]
    assert "[4096, 300]" in head["detail"].partition("→")[2]
    assert "shapes" not in row(comparison, "operator", "aten::conv2d", "forward")["change"]
    assert set(comparison.table["level"]) == {"phase", "module", "operator", "primitive"}
    assert_adds_up(comparison)


def test_an_unfrozen_backbone():
    comparison = dl.compare(record(frozen=True), record())
    for key in [
        ("operator", "aten::convolution_backward", "backward"),
        ("primitive", "onednn convolution", "backward_weights"),
        ("module", "model.backbone.2", "backward"),
    ]:
        assert row(comparison, *key)["change"] == "appeared"
        assert row(comparison, *key)["difference_ms"] > 0
    products = row(comparison, "operator", "aten::mm", "backward")
    assert products[["a_calls", "b_calls"]].tolist() == [1, 2]
    assert "calls" in products["change"]
    assert_adds_up(comparison)


def test_a_layout_change():
    comparison = dl.compare(record(), record(layout=torch.channels_last))
    reorders = row(comparison, "primitive", "onednn reorder", "")
    assert reorders["b_calls"] < reorders["a_calls"]
    convolution = row(comparison, "primitive", "onednn convolution", "forward")
    assert "implementation" in convolution["change"]
    assert "src:acdb" in convolution["detail"].partition("→")[2]


def test_runs_of_different_length_are_compared_per_step():
    comparison = dl.compare(record(steps=2), record(steps=6))
    assert comparison.basis == "step"
    assert (
        row(comparison, "operator", "aten::conv2d", "forward")[["a_calls", "b_calls"]].eq(2).all()
    )


def test_changed_threads_and_a_renamed_model():
    old = new = None
    profiles, threads = [], torch.get_num_threads()
    for count in (1, 2):
        old, new = (torch.nn.Linear(2, 2), None) if count == 1 else (None, torch.nn.Linear(2, 2))
        torch.set_num_threads(count)
        with dl.record() as r:
            (old or new)(torch.ones(2))
        profiles.append(r.profile)
    torch.set_num_threads(threads)
    comparison = dl.compare(*profiles)
    assert comparison.settings.values.tolist() == [["intra_threads", "1", "2"]]
    assert row(comparison, "module", "old", "forward")[["a_calls", "b_calls"]].eq(1).all()
    assert "intra-op threads: 1 → 2" in repr(comparison)


def test_logs_and_traces(tmp_path):
    def load(text):
        (tmp_path / "file").write_text(text)
        return dl.load(tmp_path / "file")

    logs = dl.compare(load(LOG), load(LOG + line(CONV, 4)))
    assert (logs.basis, logs.difference_ms) == ("library", 4)
    assert logs.table.iloc[0][["name", "difference_ms"]].tolist() == ["onednn convolution", 4]
    traces = dl.compare(load(trace()), load(trace(kernel_us=1880)))
    assert row(traces, "kernel", "sgemm", "")["difference_ms"] == pytest.approx(1.58)
    assert_adds_up(traces)
    with pytest.raises(dl.DlprofError, match="nothing in common"):
        dl.compare(load(LOG), load(trace()))
    with pytest.raises(dl.DlprofError, match=r"dl\.load"):
        dl.compare("a.dlprof", "b.dlprof")


def test_a_profile_against_itself(profile):
    comparison = dl.compare(profile, profile)
    assert not comparison.table["difference_ms"].any()
    assert set(comparison.table["change"]) == {""}


@pytest.mark.parametrize(
    ("wall_ms", "opening"),
    [(520, "planted (B) takes 52.0 ms"), (9000, "The median step is 50% shorter")],
)
def test_warm_up_does_not_hide_a_faster_step(wall_ms, opening):
    before = planted(stats={"step_p50_ms": 100})
    after = replace(planted(stats={"step_p50_ms": 50}), wall_ms=wall_ms)
    assert repr(dl.compare(before, after)).startswith(opening)


def test_two_profiles_of_one_name_are_told_apart(profile):
    assert "four steps (B) and four steps (A)" in repr(dl.compare(profile, profile))
