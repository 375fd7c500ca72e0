"""Gets the interpreter lock promptly for the thread that looks at stacks.

Python asks the lock's holder to hand it over only after the switch interval, 5 ms by default.
Before that the holder has mostly released it by itself, in an operator or a read, and all the
Python that came before would be charged to that call.
"""

import ctypes
import sys
import threading
import time
from contextlib import suppress

# While a long call holds the lock, the waiting thread wakes once in each interval. So the sharp
# one is only for a loop of steps, and only while the thread keeps to its allowance of CPU time.
# With less than this, the thread spins instead of sleeping, on the core that it waits for.
_GENTLE_SECONDS, _SHARP_SECONDS = 2e-4, 2.5e-5
_ALLOWED_SHARE, _ALLOWED_AT_FIRST_NS = 0.008, 7_000_000
_PR_SET_TIMERSLACK = 29
_REVIEW_NS = 40_000_000
_BUSY_SHARE = 0.1


class Switching:
    """Busy threads would pass the lock to and fro all the time, so they keep the usual interval."""

    def __init__(self) -> None:
        self.usual_ns = 0
        """How long other threads were busy."""
        self._usual = sys.getswitchinterval()
        self._ours: float | None = None
        self._others_are_busy = False
        self._cpu_ns: dict[int, int] = {}
        self._started = self._reviewed = time.perf_counter_ns()

    def begin(self, watched: int) -> None:
        """To be called on the thread that looks."""
        if sys.platform == "linux":
            # Or each of this thread's timeouts would come 50 µs late.
            with suppress(OSError, AttributeError):
                ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._cpu_ns = _cpu_of_others(watched)

    def review(self, watched: int) -> None:
        now = time.perf_counter_ns()
        if (elapsed := now - self._reviewed) < _REVIEW_NS:
            return
        before, self._cpu_ns, self._reviewed = self._cpu_ns, _cpu_of_others(watched), now
        if self._others_are_busy:
            self.usual_ns += elapsed
        used = sum(ns - before.get(thread, 0) for thread, ns in self._cpu_ns.items())
        self._others_are_busy = used > _BUSY_SHARE * elapsed

    def restore(self) -> None:
        """An interval that the user has set meanwhile stays."""
        if sys.getswitchinterval() == self._ours:
            # Python keeps whole microseconds, and rounds down.
            sys.setswitchinterval(self._usual + 1e-7)
        self._ours = None

    def hasten(self, in_a_loop: bool) -> None:
        allowed = _ALLOWED_AT_FIRST_NS + _ALLOWED_SHARE * (time.perf_counter_ns() - self._started)
        is_sharp = in_a_loop and time.thread_time_ns() < allowed
        interval = _SHARP_SECONDS if is_sharp else _GENTLE_SECONDS
        if not self._others_are_busy and sys.getswitchinterval() == self._usual:
            sys.setswitchinterval(min(self._usual, interval) + 1e-7)
            self._ours = sys.getswitchinterval()


def _cpu_of_others(watched: int) -> dict[int, int]:
    times = {}
    skipped = watched, threading.get_ident()
    for thread in threading.enumerate() if sys.platform == "linux" else ():
        if thread.native_id and thread.ident not in skipped:
            # Linux's clock for a thread. pthread_getcpuclockid may crash on one that has ended.
            with suppress(OSError):
                times[thread.native_id] = time.clock_gettime_ns(~thread.native_id << 3 | 6)
    return times
