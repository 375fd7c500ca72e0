"""The one way that long operations report progress, and keep to their budget."""

import sys
import time
from collections.abc import Callable
from typing import Any

from dlprof_jupyter.base.bars import TickingBar
from dlprof_jupyter.base.checks import positive


class Deadline:
    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.seconds, self._clock = seconds, clock
        self._started = clock()

    @property
    def used(self) -> float:
        return self._clock() - self._started

    @property
    def left(self) -> float:
        return max(0.0, self.seconds - self.used)

    def within(self, seconds: float) -> "Deadline":
        """A new one from now, on the same clock."""
        return Deadline(seconds, self._clock)

    def share(self, fraction: float) -> "Deadline":
        """That part of what is left, from now."""
        return self.within(self.left * fraction)


def checked_budget(value: Any) -> float:
    return positive("budget", value)


def announce(message: str) -> None:
    print(message, file=_stream(), flush=True)


def progress_bar(title: str, total: float) -> Any:
    """A text bar, which appears only if there is a wait and leaves nothing behind."""
    return TickingBar(
        total=total,
        desc=title,
        file=_stream(),
        leave=False,
        delay=0.5,
        miniters=0,
        mininterval=0.3,
        bar_format="{desc} {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}",
    )


def _stream() -> Any:
    # A notebook paints the error stream red; in a shell, output may be piped.
    return sys.stdout if "ipykernel" in sys.modules else sys.stderr
