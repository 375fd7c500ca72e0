"""Findings in the summary and the panel, and on files from elsewhere."""

import gc
import weakref
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dlprof_jupyter as dl
from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile
from dlprof_jupyter.analysis.findings.snippets import trial_line
from dlprof_jupyter.capture.model_identity import identity_of
from dlprof_jupyter.optimization.outcomes import Outcome, SearchResult, Trial
from dlprof_jupyter.optimization.report import ModelReport, OptimizationReport, optimizations
from dlprof_jupyter.profiles.facts import Usage
from dlprof_jupyter.views.blocks import Code, Link, ViewOptions
from dlprof_jupyter.views.catalogue import build, encoded
from dlprof_jupyter.views.optimization import summary as optimization_summary
from dlprof_jupyter.views.report_tabs import build_report
from dlprof_jupyter.views.static_blocks import blocks_as_text

from support.findings import finding, planted, primitive

TIMING = SimpleNamespace(ratio=1.5, low=1.4, high=1.6, baseline_ms=90, candidate_ms=60)
LINK = Link("Show the trial", "optimization")


@pytest.fixture(autouse=True)
def no_reports():
    optimizations.recent.clear()
    yield
    optimizations.recent.clear()


def shown(profile, view="findings"):
    blocks = build(profile, view, ViewOptions())
    encoded(blocks)
    return blocks


def words(blocks):
    return " ".join(blocks_as_text(blocks).split())


def publish(model, *trials):
    report = OptimizationReport(
        [ModelReport("model", model, SearchResult({}, {}, None, list(trials), ""))], ""
    )
    optimizations.publish(report)
    return report


def on_amx():
    return planted(machine={"isa": "Intel AMX"})


def test_the_summary_and_the_overview_lead_with_the_findings():
    assert "1. Run the matrix work in bfloat16 (may save 540 ms)" in repr(on_amx())
    assert "1. Run the matrix work in bfloat16" in on_amx()._repr_html_()
    assert Link("Show 1 finding", "findings") in shown(on_amx(), "overview")
    assert "What to change" not in repr(planted()) + planted()._repr_html_()


def test_text_from_a_file_stays_text():
    profile = planted(primitives=[primitive("convolution", 400, "ref:<b>\x1b")])
    assert "<b>" not in profile._repr_html_() and "\x1b" not in repr(profile)


def test_a_finding_offers_its_trial_and_then_shows_it():
    profile = on_amx()
    offer = Code(trial_line(PreparedProfile(profile), "bf16"))
    assert offer.code == "%%dlopt --only bf16 --allow bf16"
    profile.models["model"] = model = frozenset({1})
    assert offer in shown(profile)
    publish(
        model,
        Trial(("allocator", "bf16"), ("allocator",), Outcome.KEPT, TIMING),
        Trial(("allocator", "bf16", "compile"), ("allocator", "bf16"), Outcome.FAILED),
        Trial(("allocator", "bf16"), (), Outcome.CONFIRMED, TIMING),
    )
    blocks = shown(profile)
    assert offer not in blocks and LINK in blocks
    for part in ("bf16, on top of allocator", "Outcome kept", "before 90.0 ms", "after 60.0 ms"):
        assert part in words(blocks)

    publish(frozenset({2}), Trial(("bf16",), (), Outcome.SLOWER, TIMING))
    assert "Outcome kept" in words(shown(profile)) and LINK not in shown(profile)


def test_a_remedy_that_was_not_allowed_is_shown_as_advice():
    profile, advice = on_amx(), 'It costs precision; pass allow=("bf16",).'
    profile.models["model"] = model = frozenset({1})
    report = publish(model, Trial(("bf16",), (), Outcome.NOT_ALLOWED, detail=advice))
    assert advice in words(shown(profile))
    assert Code(trial_line(PreparedProfile(profile), "bf16")) in shown(profile)
    assert advice in words(optimization_summary(report))
    assert advice in words(build_report("optimization", ViewOptions()))


def test_the_suggested_call_allows_a_cut_backward_pass():
    call = trial_line(PreparedProfile(planted()), "cut_backward")
    assert call.endswith("--allow cut_backward")


@pytest.mark.slow
def test_only_a_trial_of_the_profiled_model_is_quoted(monkeypatch, tmp_path):
    def is_quoted(profile, tried, module):
        found = Finding(id="x", title="x", evidence="x", code="x", module=module, remedy="bf16")
        monkeypatch.setattr("dlprof_jupyter.views.findings.findings_of", lambda _: [found])
        optimizations.recent.clear()
        publish(identity_of(tried), Trial(("bf16",), (), Outcome.FAILED, detail="the evidence"))
        return "the evidence" in words(shown(profile))

    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    twin, loss, x = deepcopy(net), nn.MSELoss(), torch.ones(2, 4)
    with dl.record() as alone:
        loss(net(x), x)
    with dl.record() as both:
        twin(net(x))
    alone.profile.save(tmp_path / "saved.dlprof")
    for module in ("net.0", "loss", None):
        assert is_quoted(alone.profile, net, module)
        assert is_quoted(alone.profile, nn.Sequential(net), module)
        assert not is_quoted(alone.profile, twin, module)
        assert not is_quoted(alone.profile, net[0], module)
        assert not is_quoted(dl.load(tmp_path / "saved.dlprof"), net, module)
    assert is_quoted(both.profile, twin, "twin.1")
    assert not is_quoted(both.profile, twin, "net.1")
    assert not is_quoted(both.profile, twin, None)
    assert is_quoted(both.profile, nn.ModuleList([net, twin]), None)

    gone = weakref.ref(twin[0])
    del twin
    gc.collect()
    assert gone() is None


def test_hardware_counters_are_shown_or_explained():
    counted = planted(stats={"usage": Usage(instructions=30, cycles=20, last_level_misses=1)})
    assert "Instructions per cycle 1.50" in words(shown(counted))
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


@pytest.mark.slow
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
