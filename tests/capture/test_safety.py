import _thread
import gc
import random
import signal
import threading
import time
import weakref

import psutil
import pytest
import torch

import dlprof_jupyter as dl
from dlprof_jupyter.capture import sampler
from dlprof_jupyter.capture.aggregator import Aggregator
from dlprof_jupyter.capture.ledger import Ledger

from support.models import Trainer, calls


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_leaves_the_partial_profile(error):
    trainer = Trainer()
    with pytest.raises(error), dl.record() as r:
        trainer.train(2)
        raise error
    assert len(r.profile.steps) == 2
    assert error.__name__ in r.profile.notes[0]


@pytest.mark.slow
def test_interrupts_at_random_moments(monkeypatch):
    monkeypatch.setattr(sampler, "WHOLE_EVENTS", 1500)
    trainer, delays = Trainer(), random.Random(0)
    for _ in range(15):
        with pytest.raises(KeyboardInterrupt), dl.record() as r:
            threading.Timer(delays.uniform(0, 0.2), _thread.interrupt_main).start()
            for _ in range(10_000):
                trainer.train(4)
        assert "KeyboardInterrupt" in r.profile.notes[0]


@pytest.mark.parametrize("method", ["begin", "end", "settle", "prepare_samples"])
@pytest.mark.parametrize("call", [1, 2, 7])
def test_an_interrupt_amid_the_bookkeeping_waits_for_its_end(monkeypatch, method, call):
    original, calls, finished = getattr(Ledger, method), [], []

    def interrupted(*arguments):
        calls.append(method)
        if len(calls) == call:
            signal.raise_signal(signal.SIGINT)
        original(*arguments)
        finished.append(method)

    monkeypatch.setattr(Ledger, method, interrupted)
    monkeypatch.setattr(sampler, "_CHUNK_EVENTS", 100)
    trainer, recording = Trainer(), dl.record(full=True)
    with pytest.raises(KeyboardInterrupt), recording:
        for _ in range(1000):
            trainer.train(4)
    assert len(finished) == len(calls)
    assert "KeyboardInterrupt" in recording.profile.notes[0]


def test_nested_profilers_are_refused_and_the_outer_one_lives():
    with dl.record() as r:
        with pytest.raises(dl.DlprofError, match="nested"), dl.record():
            pass
        with pytest.raises(dl.DlprofError, match="two profilers"), torch.profiler.profile():
            pass
        torch.ones(2).exp()
    assert calls(r.profile, "aten::exp") == 1
    with torch.profiler.profile() as outer:
        with pytest.raises(dl.DlprofError, match="two profilers"), dl.record():
            pass
        torch.ones(2).exp()
    assert "aten::exp" in {row.key for row in outer.key_averages()}


def test_misuse_is_explained():
    with dl.record() as r, pytest.raises(dl.DlprofError, match="has ended"):
        _ = r.profile
    with pytest.raises(dl.DlprofError, match="inside"):
        r.step()
    with pytest.raises(dl.DlprofError, match="name must be text"):
        dl.record(True)


def test_a_fault_of_ours_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr(Aggregator, "add", lambda *_: 1 / 0)
    with dl.record() as r:
        Trainer().train(5)
    assert len(r.profile.steps) == 5
    assert "ZeroDivisionError" in r.profile.notes[0]


def test_a_label_may_outlive_the_recording():
    label = torch.profiler.record_function("open")
    with dl.record() as first:
        label.__enter__()
        time.sleep(0.01)
    with dl.record() as second:
        label.__exit__(None, None, None)
    assert (calls(first.profile, "open"), calls(second.profile, "open")) == (1, 0)


def test_no_model_or_descriptor_is_kept():
    with dl.record():
        pass
    trainer = Trainer()
    model, descriptors = weakref.ref(trainer.model), psutil.Process().num_fds()
    with dl.record() as r:
        trainer.train(3)
    del trainer
    gc.collect()
    assert model() is None
    assert psutil.Process().num_fds() <= descriptors
    assert len(r.profile.steps) == 3


def test_a_python_without_memfd_records(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    with dl.record() as r:
        torch.ones(2).sum()
    assert "aten::sum" in set(r.profile.ops.name)
