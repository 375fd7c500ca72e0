import pickle
from signal import SIGABRT, SIGKILL, SIGSEGV, SIGTERM

import pytest

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.distributed.job import _failure


@pytest.mark.parametrize(
    ("statuses", "reporting", "words"),
    [
        ({0: 1, 1: -SIGKILL}, [0], "Rank 1 was ended by SIGKILL"),
        ({0: -SIGTERM, 1: -SIGSEGV}, [], "Rank 1 was ended by SIGSEGV"),
        ({0: -SIGABRT, 1: -SIGKILL}, [], "Rank 1 was ended by SIGKILL"),
        ({0: 1, 1: 1}, [0], "Rank 1 ended with status 1"),
        ({0: -SIGTERM, 1: 1}, [1], "Rank 1 failed"),
        ({0: 1, 1: 1}, [1, 0], "Rank 1 failed"),
    ],
)
def test_the_rank_that_caused_a_failure_is_named(tmp_path, statuses, reporting, words):
    (tmp_path / "statuses").write_bytes(pickle.dumps(statuses))
    for time, rank in enumerate(reporting):
        (tmp_path / f"error{rank}").write_bytes(pickle.dumps((time, rank, "error", "trace")))
    assert str(_failure(tmp_path, 2, TrialError())).startswith(words)
