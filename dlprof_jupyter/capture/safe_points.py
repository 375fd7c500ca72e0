"""When torch's profiler can be stopped and started again without crashing the process.

A range that opens in one profiler session and ends in the next writes to freed memory. Labels
and modules are closed by hand around a restart. Operators cannot be, so a restart waits until no
thread is inside one.
"""

import sys
import threading
from collections.abc import Collection, Hashable, Iterator
from types import FrameType

from dlprof_jupyter.capture.stack_sampler import THREAD_NAME
from dlprof_jupyter.capture.thread_frames import current_frames
from dlprof_jupyter.torch_compat.call_patches import Patches, is_call_wrapper
from dlprof_jupyter.torch_compat.profiler_ranges import may_hold_a_range, pack_hook_code

_NEVER_CALL_TORCH = {*sys.stdlib_module_names, "zmq", "ipykernel", "IPython", "tornado", "debugpy"}


class SafePoints:
    def __init__(self) -> None:
        # Whatever was running when recording began holds no range of ours.
        self._outer = set(_stack(sys._getframe()))
        self._inside_operator: dict[int, Hashable] = {}

    def outside_operators(self, frame: FrameType | None) -> bool:
        pack_hook = pack_hook_code()
        for caller in _stack(frame):
            if caller in self._outer:
                break
            if may_hold_a_range(caller) or caller.f_code is pack_hook:
                return False
        return True

    def busy_threads(self) -> dict[int, FrameType]:
        """Other Python threads that may be inside an operator, by their system id."""
        frames = current_frames()
        return {
            thread.native_id: frame
            for thread in threading.enumerate()
            if thread is not threading.current_thread() and thread.native_id is not None
            if thread.name != THREAD_NAME
            if (frame := frames.get(thread.ident or 0)) and not self._is_waiting(frame)
        }

    def note_stop(self, recorded_threads: Collection[Hashable], busy: dict[int, Hashable]) -> None:
        self._inside_operator = {
            thread: position for thread, position in busy.items() if thread in recorded_threads
        }

    def may_restart(self) -> bool:
        """True once each thread that was busy at the last stop has been seen elsewhere."""
        if self._inside_operator:
            busy = self.busy_threads()
            self._inside_operator = {
                thread: held
                for thread, held in self._inside_operator.items()
                if (frame := busy.get(thread))
                and (position_of(frame) == held or not self.outside_operators(frame))
            }
        return not self._inside_operator

    def _is_waiting(self, frame: FrameType) -> bool:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        # Thread.run and its like call their target directly, and that may be an operator.
        calls_target = frame.f_code.co_name == "run" and package in ("threading", "concurrent")
        return package in _NEVER_CALL_TORCH and not calls_target and self.outside_operators(frame)


def is_importing(frame: FrameType | None) -> bool:
    """An import takes time and memory, but makes few events."""
    return any(caller.f_code.co_name == "_find_and_load" for caller in _stack(frame))


def position_of(frame: FrameType) -> Hashable:
    return frame.f_code, frame.f_lasti


def is_bookkeeping(frame: FrameType | None) -> bool:
    """Whether this is our own code, or code that it called for itself rather than for the user."""
    callers = (caller for caller in _stack(frame) if caller is frame or not is_call_wrapper(caller))
    return any(map(_is_ours, callers))


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_ours(frame: FrameType) -> bool:
    scope = frame.f_globals
    return scope.get("__package__") == __package__ or scope.get("__name__") == Patches.__module__
