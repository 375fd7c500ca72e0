"""Findings in the summary and the panel, and on files from elsewhere."""

from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import dlprof_jupyter as dl
from dlprof_jupyter import reports
from dlprof_jupyter.profiles.facts import Usage
from dlprof_jupyter.views.blocks import Code, Link, ViewOptions
from dlprof_jupyter.views.catalogue import build, encoded
from dlprof_jupyter.views.static_blocks import blocks_as_text

from support.findings import finding, planted, primitive

TRIAL = {"speedup": 1.5, "low": 1.4, "high": 1.6, "before_ms": 90, "after_ms": 60, "detail": ""}


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr(reports, "latest", {})


def shown(profile, view="findings"):
    blocks = build(profile, view, ViewOptions())
    encoded(blocks)
    return blocks


def on_amx():
    return planted(machine={"isa": "Intel AMX"})


def test_the_summary_and_the_overview_lead_with_the_findings():
    assert "1. Run the matrix work in bfloat16 (may save 360 ms)" in repr(on_amx())
    assert "1. Run the matrix work in bfloat16" in on_amx()._repr_html_()
    assert Link("Show 1 finding", "findings") in shown(on_amx(), "overview")
    assert "What to change" not in repr(planted()) + planted()._repr_html_()


def test_text_from_a_file_stays_text():
    profile = planted(primitives=[primitive("convolution", 400, "ref:<b>\x1b")])
    assert "<b>" not in profile._repr_html_() and "\x1b" not in repr(profile)


def test_a_finding_offers_its_trial_and_then_shows_it():
    offer = Code('dl.optimize(step, model, allow=("bf16",))')
    assert offer in shown(on_amx())
    trials = [
        ("allocator+bf16", "allocator", "kept"),
        ("allocator+bf16+compile", "allocator+bf16", "failed"),
        ("allocator+bf16", "", "confirmed"),
    ]
    table = pd.DataFrame(trials, columns=["remedies", "against", "outcome"]).assign(**TRIAL)
    reports.latest["optimization"] = SimpleNamespace(trials=table)
    blocks = shown(on_amx())
    assert offer not in blocks and Link("Show the trial", "optimization") in blocks
    for part in ("bf16, on top of allocator", "Outcome: kept", "before: 90.0 ms", "after: 60.0 ms"):
        assert part in blocks_as_text(blocks)


def test_hardware_counters_are_shown_or_explained():
    counted = planted(stats={"usage": Usage(instructions=30, cycles=20, last_level_misses=1)})
    assert "Instructions per cycle: 1.50" in blocks_as_text(shown(counted))
    refused = planted(stats={"usage": Usage(no_counters="there are none")})
    assert "need hardware counters, and there are none." in blocks_as_text(shown(refused))


@pytest.mark.parametrize(("queued_ms", "is_said"), [(600, True), (50, False)])
def test_a_crowded_machine_is_pointed_out(queued_ms, is_said):
    profile = planted(stats={"usage": Usage(queued_ms=queued_ms)})
    assert ("The cores were crowded" in repr(profile)) == is_said


def test_a_profile_of_the_first_format():
    profile = dl.load(Path(__file__).parents[1] / "fixtures/format-1.dlprof")
    assert not finding(profile, "page_faults")
    assert "facts that this file lacks" in blocks_as_text(shown(profile))


def test_an_empty_run():
    with dl.record() as recording:
        pass
    assert recording.profile.findings == []


def test_real_logs(corpus):
    profiles = {path.stem: dl.load(path) for path in corpus.glob("verbose/*.log")}
    for profile in profiles.values():
        assert not finding(profile, "too_many_threads") and shown(profile)
    assert finding(profiles["v3.7-pytorch-yolo-avx2"], "reorders")
    assert (
        "ref:any" in finding(profiles["v1.4-benchdnn-softmax-make"], "reference_kernels").evidence
    )


@pytest.mark.parametrize("name", ["a100-alexnet-no-shapes", "h100-bert-small", "mi210-gpu-only"])
def test_real_gpu_traces_get_no_advice(corpus, name):
    assert dl.load(corpus / f"traces/{name}.pt.trace.json.gz").findings == []
