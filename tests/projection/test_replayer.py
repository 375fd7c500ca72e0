import pytest
import torch

import dlprof_jupyter as dl
from dlprof_jupyter.base.errors import WorkerLost
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.projection.replay import replayer
from dlprof_jupyter.projection.replay.recorded import call_at, site_tree
from dlprof_jupyter.projection.replay.stopwatch import time_call
from dlprof_jupyter.trials.pool import Hosted


def doubled(number: int) -> int:
    return 2 * number


@pytest.fixture
def notes_after(monkeypatch, tmp_path):
    monkeypatch.setenv("DLPROF_CACHE", str(tmp_path))

    def measure(call):
        monkeypatch.setattr(Hosted, "call", call)
        with replayer.Replayer(Deadline(60), 1) as one:
            one.measure(doubled, [1], 1, "")
            return list(one.notes())

    return measure


def test_a_replay_from_busy_cores_keeps_its_note_in_the_store(notes_after):
    def busy(*_):
        return replayer._Measurement(2, (1.0, 1.0), seconds=1), 10**9

    assert notes_after(busy) == notes_after(None) == [replayer.BUSY_NOTE]


def test_a_lost_worker_is_noted(notes_after):
    def killed(*_):
        raise WorkerLost("It was killed.")

    (note,) = notes_after(killed)
    assert "It was killed." in note


def uses_onednn(_: int) -> bool:
    return torch.backends.mkldnn.enabled


def test_replays_run_the_kernels_that_the_caller_has_chosen(monkeypatch):
    answers = []
    for enabled in (True, False):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
        with replayer.Replayer(Deadline(60), 1) as one:
            # A worker's torch starts with the defaults.
            def call(_, method, *arguments):
                torch.backends.mkldnn.enabled = True
                return method(None, *arguments)

            monkeypatch.setattr(Hosted, "call", call)
            answers.append(one.measure(uses_onednn, [1], torch.get_num_threads(), "")[1])
    assert answers == [True, False]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
def test_a_fused_optimizer_is_replayed_on_parameters_like_its_own(kind, dtype):
    model = torch.nn.Linear(24, 40, dtype=getattr(torch, dtype))
    optimizer = kind(model.parameters(), fused=True)
    with dl.record() as recording:
        model(model.weight.detach()).sum().backward()
        optimizer.step()
    sites = site_tree(recording.profile.call_sites).values()
    (call,) = (call_at(site) for site in sites if site.row.name.startswith("aten::_fused_"))
    assert [(one.shape, one.dtype) for one in call.arguments[0]] == [
        ((40, 24), dtype),
        ((40,), dtype),
    ]
    assert time_call(call).best_ms > 0
