import operator
import os
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest
import torch

from dlprof_jupyter import apply_remedies
from dlprof_jupyter.base.errors import ArgumentError, TrialError, WorkerLost
from dlprof_jupyter.trials import serving
from dlprof_jupyter.trials.copying import snapshot_of
from dlprof_jupyter.trials.worker import Worker


def test_a_worker_answers_reports_and_outlives_errors_and_prints():
    with Worker({"DLPROF_PROBE": "set"}) as worker:
        assert worker.call(os.getenv, "DLPROF_PROBE") == "set"
        assert worker.call(print, "not an answer") is None
        with pytest.raises(TrialError, match="ZeroDivisionError"):
            worker.call(operator.truediv, 1, 0)
        seen = []
        worker.call(serving.report, 7, on_progress=seen.append)
        assert seen == [7]
        pid = worker.call(os.getpid)
    assert not psutil.pid_exists(pid)


def test_a_crash_and_a_hang_are_named():
    with Worker() as worker, pytest.raises(WorkerLost, match="Segmentation fault"):
        worker.call(signal.raise_signal, signal.SIGSEGV)
    with Worker() as worker:
        with pytest.raises(WorkerLost, match="without an answer"):
            worker.call(time.sleep, 60, timeout=0.3)
        assert not worker.alive


def test_the_copy_keeps_links_views_gradients_and_the_random_state():
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    data = torch.randn(8, 4)
    view = data[2:]

    def step():
        view.add_(torch.rand(1))
        model(data).sum().backward()
        optimizer.step()
        return model(data).detach()

    step()
    with snapshot_of(step, model) as snapshot:
        expected = step()
        copied_step, copied_model = snapshot.restore()
        assert torch.equal(copied_step(), expected)
    assert copied_model is not model
    assert torch.equal(copied_model.weight, model.weight)
    assert not os.path.exists(snapshot.path)


def test_what_cannot_be_copied_is_named():
    batches = (torch.ones(1) for _ in range(3))
    with pytest.raises(TrialError, match=r"`batches` \(a generator\)"):
        snapshot_of(lambda: next(batches)).__enter__()
    with pytest.raises(ArgumentError, match="not a Tensor"):
        snapshot_of(torch.ones(1)).__enter__()


def test_code_that_names_one_of_torchs_odd_modules_is_copied():
    def step():
        return torch.nn.Linear(1, 1).classes if torch.backends.mkldnn is None else torch.ops

    with snapshot_of(step) as snapshot:
        assert snapshot.restore()[0]() is torch.ops


def test_compilation_is_never_lost_in_silence():
    model = torch.nn.Linear(1, 1)
    undo = apply_remedies(int, model, scheduler=[""])
    with snapshot_of(model) as snapshot:
        assert snapshot.restore()[0]._compiled_call_impl is not None
    undo()
    model.compile()
    with pytest.raises(TrialError, match=r"model\.compile"):
        snapshot_of(model).__enter__()


def test_an_interrupt_while_a_worker_starts_leaves_no_process():
    def interrupting():
        raise KeyboardInterrupt
        yield

    with pytest.raises(KeyboardInterrupt):
        Worker(cpus=interrupting())
    assert not psutil.Process().children()


def test_an_interrupt_just_after_the_fork_leaves_no_process(monkeypatch):
    class Interrupted(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(subprocess, "Popen", Interrupted)
    with pytest.raises(KeyboardInterrupt):
        Worker()
    assert not psutil.Process().children()


def test_a_killed_worker_has_no_size():
    with Worker() as worker:
        os.kill(worker.call(os.getpid), signal.SIGKILL)
        worker.has_answered(10)
        with pytest.raises(WorkerLost, match="signal 9"):
            worker.resident_bytes()


def test_an_answer_that_cannot_be_read_is_named():
    unreadable = "type('Odd', (), {'__reduce__': lambda _: (int, ('many',))})()"
    with Worker() as worker, pytest.raises(WorkerLost, match=r"could not be read.*many"):
        worker.call(eval, unreadable)


def test_the_copy_keeps_what_a_remedy_put_on_the_optimizer():
    optimizer = torch.optim.Adam(torch.nn.Linear(1, 1).parameters())
    optimizer._init_group = partial(torch.optim.Adam._init_group, optimizer)
    with snapshot_of(int, optimizer) as snapshot:
        copied = snapshot.restore()[1]
    assert vars(copied)["_init_group"].args[0] is copied


@pytest.mark.slow
def test_a_worker_restores_a_model_without_importing_dynamo():
    with snapshot_of(torch.nn.Linear(1, 1)) as snapshot, Worker() as worker:
        worker.call(snapshot.restore)
        assert not worker.call(eval, "'torch._dynamo' in __import__('sys').modules")


def test_a_worker_can_hand_files_back_through_a_folder(tmp_path):
    with Worker(writable=[tmp_path]) as worker:
        worker.call((tmp_path / "model.onnx").write_text, "exported")
    assert (tmp_path / "model.onnx").read_text() == "exported"
