import errno
import os
import resource
import signal
import tempfile

import pytest
import torch

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.distributed.job import run_on_ranks
from dlprof_jupyter.trials.copying import snapshot_of


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert not list(tmp_path.iterdir())


def test_an_interrupt_never_lands_inside_torchs_writer(monkeypatch):
    save, saved = torch.save, []

    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        saved.append(save(*arguments, **options))

    monkeypatch.setattr(torch, "save", interrupted)
    with pytest.raises(KeyboardInterrupt), snapshot_of(int):
        pass
    assert saved


def test_ranks_without_room_say_so():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(TrialError, match=os.strerror(errno.EFBIG)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            run_on_ranks(int, (), [[0]], 60)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
