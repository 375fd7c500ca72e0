"""A failure here can be a segfault."""

import gc
from contextlib import suppress

import pytest
import torch
from torch.autograd import profiler, profiler_legacy

import dlprof_jupyter as dl

from support.models import calls

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


def scheduled(wait=1, **settings):
    plan = torch.profiler.schedule(wait=wait, warmup=2, active=2)
    return torch.profiler.profile(schedule=plan, **settings)


def refused():
    return pytest.raises(dl.DlprofError, match="two profilers")


def run_steps(other, steps):
    for _ in range(steps):
        torch.ones(2).cos()
        other.step()


@pytest.mark.parametrize("memory", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        torch.profiler.profile,
        scheduled,
        lambda: scheduled(wait=0),
        profiler.profile,
        *[profiler.emit_itt] * torch.profiler.itt.is_available(),
        profiler_legacy.profile,
    ],
)
def test_a_refused_profiler_harms_neither_the_recording_nor_itself(make, memory):
    other = make()
    with dl.record(memory=memory) as r:
        with refused(), other:
            pass
        torch.ones(2).exp()
    assert calls(r.profile, "aten::exp") == 1
    with other:
        torch.ones(2).exp()


@pytest.mark.parametrize("steps_before", [0, 1, 2, 5, 6])
@pytest.mark.parametrize("ends", ["inside", "after", "later"])
@pytest.mark.slow
def test_a_profiler_that_was_waiting_or_warming_up(steps_before, ends):
    traces = []
    other = scheduled(on_trace_ready=lambda done: traces.append(done.key_averages()))
    other.start()
    run_steps(other, steps_before)
    with dl.record() as r:
        with refused():
            run_steps(other, 5)
        if ends == "inside":
            other.stop()
        torch.ones(2).exp()
    traces.clear()
    if ends == "later":
        run_steps(other, 5)
        assert "aten::cos" in {row.key for row in traces[0]}
    if ends != "inside":
        other.stop()
    del other
    gc.collect()
    assert calls(r.profile, "aten::exp") == 1


def test_a_profiler_that_warms_up_across_a_recording_goes_on():
    with scheduled() as other:
        run_steps(other, 2)
        with dl.record():
            pass
        run_steps(other, 3)
    assert "aten::cos" in {row.key for row in other.key_averages()}


def test_a_framework_cannot_switch_our_profiler_off():
    with dl.record(memory=True) as r:
        with refused():
            torch.autograd._disable_profiler()
        with suppress(dl.DlprofError):
            profiler.profile().__exit__(None, None, None)
        torch.ones(2).exp()
    assert calls(r.profile, "aten::exp") == 1


def test_a_disabled_profiler_is_let_through():
    with dl.record() as r, profiler.profile(enabled=False):
        torch.ones(2).exp()
    assert calls(r.profile, "aten::exp") == 1
