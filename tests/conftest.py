import ctypes
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.catalogue import REMEDIES

from support.models import Trainer

IS_LINUX = sys.platform == "linux"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # A shell's background job starts with interrupts ignored, and many tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def process_state():
    label = torch.autograd.profiler.record_function
    return {
        "patched": (
            torch.nn.Module.__call__,
            torch.autograd._engine_run_backward,
            torch.utils.data.DataLoader.__iter__,
            label.__enter__,
            label.__exit__,
            torch.autograd.profiler._prepare_profiler,
            torch.profiler.profile.start,
        ),
        "profiling": torch.autograd.profiler._is_profiler_enabled,
        "signals": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGURG)),
        "timers": [thread for thread in threading.enumerate() if "dlprof" in thread.name],
        "stdout": IS_LINUX and ctypes.c_void_p.in_dll(ctypes.CDLL(None), "stdout").value,
        "threads": torch.get_num_threads(),
    }


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    before = process_state()
    yield
    assert process_state() == before


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLPROF_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def engines_only_where_asked_for(request, monkeypatch):
    """Exporting would add a minute to every search, and the tuned kernels one more race."""
    if not request.node.get_closest_marker("engines"):
        others = {n: one for n, one in REMEDIES.items() if not (one.family or one.acts_on_process)}
        monkeypatch.setattr("dlprof_jupyter.optimization.request.REMEDIES", others)


@pytest.fixture(scope="session")
def corpus():
    folder = Path(__file__).resolve().parents[2] / "shared" / "corpus"
    if not folder.is_dir():
        pytest.skip("the corpus of real files is not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def profile():
    """Four training steps of a small convolutional network. Do not change it."""
    trainer = Trainer()
    with dl.record("four steps", memory=True) as recording:
        trainer.train(4)
    return recording.profile
