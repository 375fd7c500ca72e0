"""Looks at the stack, and the lines that they are charged to."""

import gc
import os
import random
import signal
import sys
import threading
import time
import weakref

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dlprof_jupyter as dl
from dlprof_jupyter.capture.data_stacks import DataStacks, inside_fetch
from dlprof_jupyter.capture.line_times import LineTimes
from dlprof_jupyter.capture.python_stacks import PythonStacks
from dlprof_jupyter.capture.safe_points import SafePoints
from dlprof_jupyter.capture.stack_sampler import THREAD_NAME, StackSampler, interval_at
from dlprof_jupyter.capture.stacks import Place, StackReader
from dlprof_jupyter.capture.switching import Switching

MS = 1_000_000
CELL = Place("__main__", "<module>", "job.py", 7)
HELPER = Place("__main__", "clean", "job.py", 2)


def installed(module, function):
    return Place(module, function, f"/env/site-packages/{module}.py", 1)


def charged(*outermost_first, phase="other"):
    lines = LineTimes()
    lines.add(outermost_first[::-1], phase, 5 * MS)
    (row,) = lines.table().itertuples()
    return row


@pytest.fixture
def looks(monkeypatch):
    """Code waits on this for a look, so that no test depends on time."""
    taken, add = [], PythonStacks._add
    monkeypatch.setattr(PythonStacks, "_add", lambda *look: (add(*look), taken.append(1)))
    return taken


def until_seen(looks):
    wanted = len(looks) + 2
    while len(looks) < wanted:
        pass


def test_time_goes_to_the_innermost_own_line():
    apply, item = installed("pandas.frame", "DataFrame.apply"), installed("pandas.s", "Series.get")
    row = charged(CELL, apply, HELPER, item)
    assert (row.line, row.function, row.outer_line, row.total_ms) == (2, "clean", 7, 5)
    assert (row.call, row.inside) == ("pandas.Series.get", None)


def test_a_framework_is_not_a_dead_end():
    train, save = installed("transformers.t", "Trainer.train"), installed("torch.s", "save")
    decorator = installed("transformers.u", "timed.<locals>.inner")
    row = charged(CELL, decorator, train, save, installed("torch.s", "_save"))
    assert (row.call, row.inside) == ("transformers.Trainer.train", "torch.save")
    encode = installed("transformers.k", "Tokenizer.encode")
    assert charged(CELL, train, encode).inside == "transformers.Tokenizer.encode"


def test_the_profiler_is_never_the_call_beneath():
    wrapper = installed("dlprof_jupyter.torch_compat.call_patches", "_module_call.<locals>.wrapper")
    tracker = installed("dlprof_jupyter.capture.tracker", "Tracker.left")
    assert charged(CELL, wrapper, tracker, installed("torch.nn", "Module.parameters")).call is None
    forward = installed("torch.nn", "Linear.forward")
    assert charged(CELL, wrapper, forward).call == "torch.Linear.forward"


def test_compiling_importing_and_code_with_no_line_of_the_users():
    row = charged(CELL, installed("sympy.core", "simplify"), phase="torch.compile")
    assert (row.phase, row.inside) == ("other", "torch.compile")
    finding = Place("importlib._bootstrap", "_find_and_load", "<frozen importlib._bootstrap>", 1)
    assert charged(CELL, finding, installed("scipy.x", "setup")).call == "import"
    assert charged(CELL, Place("__main__", "Item.__init__", "<string>", 3)).line == 7
    row = charged(installed("lightning.loop", "Loop.run"))
    assert row.file is None and pd.isna(row.line) and row.call == "lightning.Loop.run"


def test_a_look_stands_for_the_time_since_the_last_and_a_pause_for_none():
    class Planted:
        times = iter([10, None, 9, 500])

        def threads(self):
            return 0, threading.get_ident()

        def now(self):
            return next(self.times)

        def phase(self):
            return "loss"

    seen = []
    sampler = StackSampler(Planted(), StackReader(), lambda *look: seen.append(look))
    for _ in range(4):
        sampler.look()
    assert [(phase, ns) for _, phase, ns in seen] == [("loss", 10), ("loss", 490)]
    assert any(place.code == "sampler.look()" for place in seen[0][0])


def test_looks_get_rarer_with_time_and_with_their_cost():
    assert [interval_at(seconds * 10**9, 0) for seconds in (0, 5, 3600)] == [0.02, 0.05, 0.1]
    assert [interval_at(10**9, ms * MS) for ms in (10, 20)] == [0.02, 0.1]


def test_a_real_run_has_lines_in_their_phases(looks, tmp_path):
    class Slow(nn.Module):
        def forward(self):
            until_seen(looks)

    with dl.record() as recording:
        pd.Series([1]).apply(lambda _: until_seen(looks))
        Slow()()
    profile = recording.profile
    waits = profile.lines[profile.lines["function"] == "until_seen"]
    assert set(zip(waits["phase"], waits["outer_code"], strict=True)) >= {
        ("other", "pd.Series([1]).apply(lambda _: until_seen(looks))"),
        ("forward", "Slow()()"),
    }
    assert set(waits["file"]) == {__file__}
    profile.save(tmp_path / "saved")
    assert dl.load(tmp_path / "saved").lines.equals(profile.lines)


def test_looking_disturbs_nothing(looks):
    def state():
        alarms = signal.getitimer(signal.ITIMER_PROF), signal.getsignal(signal.SIGALRM)
        return sys.getprofile(), sys.gettrace(), random.getstate(), alarms

    def holding():
        tensor = torch.ones(1)
        until_seen(looks)
        return weakref.ref(tensor)

    before, interval = state(), sys.getswitchinterval()
    gc.disable()
    try:
        with dl.record():
            reference = holding()
            until_seen(looks)
            assert reference() is None and state() == before
    finally:
        gc.enable()
    assert sys.getswitchinterval() == interval


def test_an_interval_that_the_user_sets_stays():
    usual, switching = sys.getswitchinterval(), Switching()
    try:
        switching.hasten(in_a_loop=True)
        assert sys.getswitchinterval() < usual
        sys.setswitchinterval(0.25)
        switching.restore()
        switching.hasten(in_a_loop=True)
        assert sys.getswitchinterval() == 0.25
    finally:
        sys.setswitchinterval(usual + 1e-7)


def test_busy_threads_keep_the_usual_interval(monkeypatch):
    monkeypatch.setattr("dlprof_jupyter.capture.switching._REVIEW_NS", 0)
    monkeypatch.setattr("dlprof_jupyter.capture.switching._cpu_of_others", lambda _: {1: 10**15})
    usual, switching = sys.getswitchinterval(), Switching()
    switching.review(0)
    switching.hasten(in_a_loop=True)
    assert sys.getswitchinterval() == usual


def test_the_sampler_does_not_count_as_a_thread_inside_an_operator():
    with dl.record():
        (sampler,) = (one for one in threading.enumerate() if one.name == THREAD_NAME)
        assert sampler.native_id not in SafePoints().busy_threads()


def test_a_fault_of_the_sampler_costs_only_the_lines(monkeypatch):
    failed = threading.Event()
    monkeypatch.setattr(LineTimes, "add", lambda *_: (failed.set(), 1 / 0))
    with dl.record() as recording:
        failed.wait()
    assert "ZeroDivisionError" in recording.profile.notes[0]


class Blur:
    def __init__(self, work):
        self.work = work

    def __call__(self):
        self.work()


class Compose(list):
    def __call__(self):
        for one in self:
            one()


class Items:
    def __init__(self, *parts):
        self.pipeline = Compose(parts)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.pipeline()
        return index


def test_transforms_are_named():
    stacks, look = DataStacks(), StackReader().read

    def jitter():
        stacks.add(inside_fetch(look(sys._getframe())), MS)

    list(DataLoader(Items(Blur(jitter), Blur(jitter), jitter)))
    split = stacks.split()
    assert (split.activities, split.transforms) == ({"transforms": 3}, {"Blur": 2, "jitter": 1})
    assert split.hotspot.startswith("jitter (test_lines.py, line ")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="only forked workers are seen")
def test_workers_look_at_themselves(monkeypatch):
    taken, look = [], StackSampler.look
    monkeypatch.setattr(StackSampler, "look", lambda sampler: (look(sampler), taken.append(1)))
    items = Items(Blur(lambda: until_seen(taken)))
    with dl.record() as recording:
        list(DataLoader(items, num_workers=1, multiprocessing_context="fork"))
    setup = recording.profile.stats.setup
    assert list(setup.worker_transforms) == ["Blur"] and not setup.data_samples
    assert setup.worker_hotspot.startswith("until_seen (test_lines.py")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="only forked workers are seen")
def test_a_worker_that_outlives_the_recording_stops_looking():
    def interval_once_left_alone(_):
        while ended.value and any("dlprof" in one.name for one in threading.enumerate()):
            time.sleep(0.01)
        return sys.getswitchinterval()

    ended = torch.multiprocessing.Value("b", False)
    options = {"persistent_workers": True, "multiprocessing_context": "fork", "timeout": 60}
    loader = DataLoader([0], num_workers=1, collate_fn=interval_once_left_alone, **options)
    with dl.record():
        list(loader)
    ended.value = True
    assert list(loader) == [sys.getswitchinterval()]
