"""The run's clock, which stands still while the profiler does its own work."""

import gc
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

if sys.platform != "win32":
    import resource


def _page_faults() -> int:
    if sys.platform == "win32":
        return 0
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


class Clock:
    """Nanoseconds of wall and CPU time, and page faults, since it was made."""

    def __init__(self) -> None:
        self.paused_ns = 0
        self._cpu_origin = time.process_time_ns()
        self._fault_origin = _page_faults()
        self._origin = time.perf_counter_ns()

    def now(self) -> int:
        return time.perf_counter_ns() - self._origin

    def cpu_ns(self) -> int:
        return time.process_time_ns() - self._cpu_origin

    def page_faults(self) -> int | None:
        return None if sys.platform == "win32" else _page_faults() - self._fault_origin

    def skip(self, ns: int) -> None:
        """Take wall time that is reported apart off the clock."""
        self._origin += ns

    @contextmanager
    def paused(self, since: int) -> Iterator[None]:
        """Afterwards the clock goes on from `since`."""
        cpu, faults, collecting = time.process_time_ns(), _page_faults(), gc.isenabled()
        # Reading events makes many objects and no cycles; collecting would triple the time.
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()
            self._cpu_origin += time.process_time_ns() - cpu
            self._fault_origin += _page_faults() - faults
            length = self.now() - since
            self.paused_ns += length
            self.skip(length)
