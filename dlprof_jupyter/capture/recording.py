"""`dl.record`."""

from types import TracebackType

from dlprof_jupyter.base.errors import ArgumentError, DlprofError
from dlprof_jupyter.base.interrupts import interrupts_deferred
from dlprof_jupyter.capture import observers
from dlprof_jupyter.capture.interrupts import InterruptGuard
from dlprof_jupyter.capture.run import Run
from dlprof_jupyter.profiles.profile import ProfileData


class Recording:
    """A context manager that profiles its block. Make one with `record`."""

    def __init__(self, name: str, full: bool, memory: bool) -> None:
        self._settings = (name, full, memory)
        self._run: Run | None = None
        self._profile: ProfileData | None = None

    @property
    def profile(self) -> ProfileData:
        """The profile, once the block has ended, whether normally or with an exception."""
        if self._profile is None:
            raise DlprofError("The profile is ready once the `with dl.record()` block has ended.")
        return self._profile

    def step(self) -> None:
        """Mark the end of a step. Once this is called, steps are no longer detected."""
        if self._run is None:
            raise DlprofError("step() must be called inside the `with dl.record()` block.")
        self._run.tracker.mark_step()

    def __enter__(self) -> "Recording":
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
                    self._profile = run.finish(None if exits_cleanly else failure)
                    for observer in observers:
                        observer(self._profile)
        finally:
            self._guard.remove()


def record(name: str | None = None, full: bool = False, memory: bool = False) -> Recording:
    """Profile a block: `with dl.record() as r: ...`, then read `r.profile`.

    A long block is sampled unless `full` is set. `memory` adds the peak and who allocated it.
    """
    if name is not None and not isinstance(name, str):
        raise ArgumentError(f"name must be text, not {type(name).__name__}.")
    printable = (name or "profile").encode(errors="replace").decode()
    return Recording(printable, bool(full), bool(memory))
