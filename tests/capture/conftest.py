import pytest

from dlprof_jupyter.capture import clock, tracker


class FakeClock:
    """Moves when the profiled code says so, and by 1 ns at each reading."""

    def __init__(self):
        self.ns = 0

    def read(self):
        self.ns += 1
        return self.ns

    def spend(self, ms):
        self.ns += round(ms * 1e6)


@pytest.fixture
def fake_clock(monkeypatch):
    fake = FakeClock()
    for module in (clock, tracker):
        monkeypatch.setattr(module, "perf_counter_ns", fake.read)
    return fake
