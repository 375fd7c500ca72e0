import pytest
from pytest import approx

import dlprof_jupyter as dl
from benchmarks import gpu_traces
from dlprof_jupyter.simulation.overheads import SHARED


def test_the_corpus_is_predicted_and_gave_the_shared_overheads(corpus):
    traces, refused = gpu_traces.read(corpus / "traces")
    table, pooled = gpu_traces.evaluate(traces)
    assert (len(traces), len(refused)) == (7, 5)
    errors = table.loc["geometric mean"]
    assert max(errors["simulated"], errors["modelled"]) <= 8 < errors["kernel sum"]
    assert SHARED.general == approx(pooled.general, abs=1e-4)


def test_resnet50_on_four_gpus_sends_its_weights(corpus):
    result = dl.simulate(corpus / "traces/v100-resnet50-2021.pt.trace.json.gz", ranks=4, network=10)
    sent = result.timeline.query("cause == 'communication'")["total_ms"].sum()
    assert sent == approx(1.5 * 25_557_032 * 4 / 1e7, rel=0.01)


@pytest.mark.parametrize(
    ("name", "words"),
    [("mi210-gpu-only", "no operators"), ("cpu-only-shapes", "none of its kernels")],
)
def test_a_trace_that_cannot_be_predicted_says_why(corpus, name, words):
    with pytest.raises(dl.DlprofError, match=words):
        dl.simulate(corpus / f"traces/{name}.pt.trace.json.gz")
