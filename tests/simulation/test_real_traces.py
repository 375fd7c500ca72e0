import pytest
from pytest import approx

import dlprof_jupyter as dl
from benchmarks import gpu_traces
from dlprof_jupyter.simulation.overheads import SHARED

pytestmark = pytest.mark.slow


def test_the_corpus_is_replayed_and_gave_the_shared_overheads(corpus):
    traces, refused = gpu_traces.read(corpus / "traces")
    table, pooled = gpu_traces.evaluate(traces)
    assert (len(traces), len(refused)) == (11, 1)
    assert table.loc["max", "own times"] < 0.01
    assert table.loc["mean", "modelled"] < table.loc["mean", "shared"] < 35
    assert approx(pooled, abs=1e-4) == SHARED


def test_resnet50_on_four_gpus_sends_its_weights(corpus):
    result = dl.simulate(corpus / "traces/v100-resnet50-2021.pt.trace.json.gz", ranks=4, network=10)
    sent = result.timeline.query("cause == 'communication'")["total_ms"].sum()
    assert sent == approx(1.5 * 25_557_032 * 4 / 1e7, rel=0.01)


def test_slow_kernels_hide_the_loading_of_data(corpus):
    profile = dl.load(corpus / "traces/v100-resnet50-2021.pt.trace.json.gz")
    result = dl.simulate(profile, faster=dict.fromkeys(profile.kernels["name"], 0.4))
    assert result.step_ms == approx(result.kernel_sum_ms, rel=0.05)
