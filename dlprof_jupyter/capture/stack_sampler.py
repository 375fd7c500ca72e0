"""A thread that looks at another's stack now and then. It uses no signal and no trace hook."""

import random
import threading
import time
from collections.abc import Callable
from typing import Protocol

from dlprof_jupyter.capture.stacks import Stack, StackReader
from dlprof_jupyter.capture.switching import Switching
from dlprof_jupyter.capture.thread_frames import current_frames

THREAD_NAME = "dlprof-stacks"
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.02, 0.1
# The interval is this part of the time so far, so a long run pays less and is still known better.
_PART_OF_THE_RUN = 1 / 100
_CPU_SHARE, _ADVANCE_NS = 0.007, 5_000_000


class Watched(Protocol):
    def threads(self) -> tuple[int, ...]:
        """The first one that exists is looked at."""

    def now(self) -> int | None:
        """Nanoseconds from the start, or None while time does not count."""

    def phase(self) -> str: ...

    def has_moved_on(self) -> bool:
        """Whether a pass, fetch or step has begun or ended since this was last asked."""


def interval_at(elapsed_ns: int, cpu_ns: int) -> float:
    """Where looks are costly, it is as long as it takes to earn the CPU time that they used."""
    overdrawn_ns = (cpu_ns - _ADVANCE_NS) / _CPU_SHARE - elapsed_ns
    seconds = max(elapsed_ns * _PART_OF_THE_RUN, overdrawn_ns) / 1e9
    return min(max(seconds, _SHORTEST_SECONDS), _LONGEST_SECONDS)


class StackSampler:
    """Each look stands for the time since the last, so a call that holds the lock gets its due."""

    def __init__(
        self, watched: Watched, reader: StackReader, on_look: Callable[[Stack, str, int], None]
    ) -> None:
        self.switching = Switching()
        self.failure: Exception | None = None
        self._watched, self._reader, self._on_look = watched, reader, on_look
        self.cpu_ns = self._charged_ns = 0
        self._is_stopping = False
        # A bare lock wakes with less Python than an Event.
        self._alarm = threading.Lock()
        self._alarm.acquire()
        self._thread = threading.Thread(target=self._watch, name=THREAD_NAME, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            self._alarm.release()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def look(self) -> None:
        watched = self._watched
        now, phase = watched.now(), watched.phase()
        if now is None or now <= self._charged_ns:
            return
        frames = current_frames()
        thread = next(filter(frames.__contains__, watched.threads()), 0)
        stack = self._reader.read(frames.get(thread))
        # This frame is among them, and the cycle would keep the user's variables alive.
        frames.clear()
        ns, self._charged_ns = now - self._charged_ns, now
        self._on_look(stack, phase, ns)
        self.switching.review(thread)

    def _watch(self) -> None:
        # Uneven waits cannot fall in with a loop's rhythm. The user's generator is left alone.
        uniform = random.Random(time.perf_counter_ns()).uniform
        try:
            self.switching.begin(self._watched.threads()[0])
            while True:
                wait = interval_at(self._charged_ns, time.thread_time_ns()) * uniform(0.5, 1.5)
                self.switching.hasten(self._watched.has_moved_on())
                if self._alarm.acquire(True, wait):
                    break
                # Or the watched thread would take the lock back in the middle of the look.
                self.switching.restore()
                self.look()
        except Exception as error:
            self.failure = error
        finally:
            self.switching.restore()
            self.cpu_ns = time.thread_time_ns()
