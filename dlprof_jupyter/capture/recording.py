"""The context manager that records a block."""

from collections.abc import Callable
from types import TracebackType
from typing import Generic, TypeVar

from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.base.interrupts import interrupts_deferred
from dlprof_jupyter.capture.interrupts import InterruptGuard
from dlprof_jupyter.capture.run import Run
from dlprof_jupyter.profiles.profile import ProfileData

P = TypeVar("P")


class Recording(Generic[P]):
    """A context manager that profiles its block. `deliver` makes `profile` from the record."""

    def __init__(
        self, name: str, full: bool, memory: bool, deliver: Callable[[ProfileData], P]
    ) -> None:
        self._settings, self._deliver = (name, full, memory), deliver
        self._run: Run | None = None
        self._profile: P | None = None

    @property
    def profile(self) -> P:
        """The profile, once the block has ended, whether normally or with an exception."""
        if self._profile is None:
            raise DlprofError("The profile is ready once the `with dl.record()` block has ended.")
        return self._profile

    def step(self) -> None:
        """Mark the end of a step. Once this is called, steps are no longer detected."""
        if self._run is None:
            raise DlprofError("step() must be called inside the `with dl.record()` block.")
        self._run.tracker.mark_step()

    def __enter__(self) -> "Recording[P]":
        guard = InterruptGuard()
        try:
            self._run = Run(*self._settings)
        except BaseException:
            guard.remove()
            raise
        self._guard, self._profile = guard, None
        return self

    def __exit__(
        self,
        failure: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            with interrupts_deferred():
                run, self._run = self._run, None
                if run is not None and not run.in_child:
                    exits_cleanly = isinstance(error, SystemExit) and not error.code
                    self._profile = self._deliver(run.finish(None if exits_cleanly else failure))
        finally:
            self._guard.remove()
