"""Holds Ctrl-C back while the profiler's own code runs, so that nothing is left half changed."""

import _thread  # noqa: PLC2701 (public, in spite of its name)
import signal
import threading
import time
from types import FrameType

from dlprof_jupyter.base.interrupts import own_handler
from dlprof_jupyter.capture.safe_points import is_bookkeeping
from dlprof_jupyter.torch_compat.call_context import hidden_from_compiler

_RETRY_SECONDS = 0.002


class InterruptGuard:
    """For a whole recording: an interrupt that lands in our code is sent again a moment later."""

    def __init__(self) -> None:
        self._handler = own_handler()
        self._is_pending = False
        if self._handler:
            signal.signal(signal.SIGINT, self._arrived)

    def remove(self) -> None:
        if self._handler and own_handler() == self._arrived:
            signal.signal(signal.SIGINT, self._handler)
        if self._is_pending:
            self._is_pending = False
            self._handler(signal.SIGINT, None)

    @hidden_from_compiler
    def _arrived(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        self._is_pending = is_bookkeeping(frame)
        if self._is_pending:
            _thread.start_new_thread(self._send_again, ())
        else:
            self._handler(number, frame)

    def _send_again(self) -> None:
        time.sleep(_RETRY_SECONDS)
        if self._is_pending:
            self._is_pending = False
            # A real signal also ends a sleep or a wait that has begun meanwhile.
            if hasattr(signal, "pthread_kill"):
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            else:
                _thread.interrupt_main()
