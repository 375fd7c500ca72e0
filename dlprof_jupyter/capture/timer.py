"""Wakes the sampler when no step does: in code without steps, or in one very long step."""

import _thread  # noqa: PLC2701 (public, in spite of its name)
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from types import FrameType

from dlprof_jupyter.capture.clock import Clock
from dlprof_jupyter.capture.safe_points import is_bookkeeping
from dlprof_jupyter.capture.sampler import Sampler
from dlprof_jupyter.torch_compat.call_context import hidden_from_compiler

# Only ever simulated: no real signal is sent, so no system call is interrupted.
_SIGNAL: int = getattr(signal, "SIGURG", signal.SIGTERM)
_RETRY_SECONDS, _LONGEST_SLEEP_SECONDS = 0.01, 0.15
_UNANSWERED_LIMIT = 8


class Timer:
    """A signal handler runs on the main thread between two operators, which is the safe place.

    If the main thread is not the recording one, or is waiting for another, we act from here.
    """

    def __init__(
        self, clock: Clock, sampler: Sampler, on_timer: Callable[[FrameType | None], None]
    ) -> None:
        self._clock, self._sampler, self._on_timer = clock, sampler, on_timer
        self._stopped = threading.Event()
        self._unanswered = self._asked = 0
        self._thread_time = _own_thread_clock()
        self._on_main = threading.current_thread() is threading.main_thread()
        if self._on_main:
            self._previous = signal.signal(_SIGNAL, self._answer)
        self._thread = threading.Thread(target=self._watch, name="dlprof-timer", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        if self._on_main and threading.current_thread() is threading.main_thread():
            signal.signal(_SIGNAL, self._previous or signal.SIG_DFL)

    def _watch(self) -> None:
        wait = _RETRY_SECONDS
        while not self._stopped.wait(wait):
            until_due = (self._sampler.due - self._clock.now()) / 1e9
            remaining = until_due - self._sampler.lead_ns / 1e9
            # An unanswered signal stays pending, and each wake-up takes a core from the operator.
            retry = _RETRY_SECONDS * (1 + self._unanswered)
            wait = min(max(remaining, retry), _LONGEST_SLEEP_SECONDS)
            if remaining > 0:
                continue
            if self._on_main:
                if not self._unanswered:
                    self._asked = self._thread_time()
                self._unanswered += 1
                _thread.interrupt_main(signal.Signals(_SIGNAL))
            if until_due > 0:
                continue
            if not self._on_main or (self._unanswered > _UNANSWERED_LIMIT and self._main_waits()):
                self._on_timer(None)

    def _main_waits(self) -> bool:
        busy = self._sampler.safe_points.busy_threads()
        return bool(busy) and threading.main_thread().native_id not in busy

    @hidden_from_compiler
    def _answer(self, _: int, frame: FrameType | None) -> None:
        self._sampler.loops.note_answer(self._thread_time() - self._asked)
        self._unanswered = 0
        if not self._stopped.is_set() and frame is not None and not is_bookkeeping(frame):
            self._on_timer(frame)


def _own_thread_clock() -> Callable[[], int]:
    """This thread's CPU time, readable from others. Unlike wall time, it ignores other load."""
    if hasattr(time, "pthread_getcpuclockid"):
        return partial(time.clock_gettime_ns, time.pthread_getcpuclockid(threading.get_ident()))
    return time.process_time_ns
