import pytest

from dlprof_jupyter import reports
from dlprof_jupyter.threads import settings as threads


@pytest.fixture(autouse=True)
def forgets_reports(monkeypatch):
    before = dict(reports.latest)
    monkeypatch.setattr(threads.requested, "pools", None)
    yield
    reports.latest.clear()
    reports.latest.update(before)
