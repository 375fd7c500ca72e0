"""The frames of all threads, taken without a garbage collection.

Python 3.11 may collect while it makes a frame's object. A finalizer then lets other threads run,
which deadlocks inside `sys._current_frames`, and can free the frame that `f_back` is reading.
"""

import gc
import os
import sys
import threading
from types import FrameType

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child that is forked in between would never collect.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def current_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame. Those of its callers have their objects too."""
    with _lock:
        # Unlike `gc.disable`, the threshold is not what other threads switch on and off.
        thresholds = gc.get_threshold()
        try:
            gc.set_threshold(0)
            return _with_callers(sys._current_frames())
        finally:
            gc.set_threshold(*thresholds)


def _with_callers(frames: dict[int, FrameType]) -> dict[int, FrameType]:
    frame: FrameType | None
    for frame in frames.values():
        while frame is not None:
            frame = frame.f_back
    return frames
