import pytest

from dlprof_jupyter.threads import settings as threads
from dlprof_jupyter.threads.report import tunings


@pytest.fixture(autouse=True)
def forgets_reports(monkeypatch):
    monkeypatch.setattr(threads.requested, "pools", None)
    yield
    tunings.recent.clear()
