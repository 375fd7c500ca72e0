import os
import signal
from contextlib import ExitStack
from functools import partial

import psutil
import pytest

from dlprof_jupyter.base.errors import WorkerLost
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.trials.pool import Pool


def test_an_object_keeps_its_state_and_is_made_again_after_a_crash():
    with Pool(Deadline(120)) as pool:
        numbers = pool.host(partial(list, [1]))
        numbers.call(list.append, 2)
        assert numbers.call(list.copy) == [1, 2]
        numbers.worker.signal(signal.SIGSTOP)
        with pytest.raises(WorkerLost):
            numbers.call(list.copy, timeout=0.2)
        assert numbers.call(list.copy) == [1]
    assert not psutil.Process().children()


def test_a_worker_is_used_again_only_by_those_whom_its_past_suits():
    with Pool(Deadline(120)) as pool:

        def process_of(reuse=True, **needs):
            hosted = pool.host(ExitStack, **needs)
            hosted.call(bool)
            pid = hosted.worker.call(os.getpid)
            hosted.release(reuse)
            return pid

        plain = process_of()
        assert process_of(marks=["a"]) == process_of(marks=["a", "b"]) == plain
        second = process_of(marks=["a"], reuse=False)
        assert len({plain, second, process_of(), process_of(environment={"A": "1"})}) == 4
