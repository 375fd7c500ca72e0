"""Holds Ctrl-C back during a block that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """For one block, also where the user's code has put a handler of its own in place."""
    if not (handler := own_handler()):
        yield
        return
    arrived: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: arrived.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(signal.SIGINT, arrived[0])


def own_handler() -> Any:
    """None where Python does not handle interrupts, or this thread may not change how."""
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    return handler if is_main and callable(handler) else None


@contextmanager
def brief_interrupts() -> Iterator[None]:
    """For work in which none of the user's code runs, so that a traceback would show only ours."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        # IPython prints this in its place.
        vars(interrupt)["_render_traceback_"] = lambda: ["KeyboardInterrupt"]
        raise
