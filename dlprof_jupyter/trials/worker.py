"""A fresh Python process that runs our functions. Whatever happens in it, the caller lives."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import IO, Any, TypeVar

import psutil

from dlprof_jupyter.base.errors import TrialError, WorkerLost
from dlprof_jupyter.base.interrupts import interrupts_deferred
from dlprof_jupyter.machine.affinity import allowed_cpus, running_on
from dlprof_jupyter.machine.processes import kill_with_children
from dlprof_jupyter.trials.sandbox.places import pending_refusal
from dlprof_jupyter.trials.scratch import scratch_folder

T = TypeVar("T")

_SHOWN_OUTPUT = 600
_SECONDS_TO_REPORT = 3
# Run with -c, because `multiprocessing` would run the user's main script again and a fork would
# hang in OpenMP. The path is set first, so that the worker imports what the caller would.
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from dlprof_jupyter.trials.serving import serve; serve()"
)


class Worker:
    """`environment` adds variables (None removes one), and `cpus` pins the process.

    The affinity mask and memory policy are otherwise the caller's. Use it in a `with` block.
    It cannot open connections, and what it writes outside the `writable` folders and the caches
    vanishes with it. Only a worker that runs none of the user's code may be not `confined`.
    """

    def __init__(
        self,
        environment: Mapping[str, str | None] | None = None,
        cpus: Iterable[int] | None = None,
        *,
        writable: Iterable[str | os.PathLike[str]] = (),
        confined: bool = True,
    ) -> None:
        variables = {**os.environ, "KINETO_LOG_LEVEL": "6", **(environment or {})}
        self._replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._answer: tuple[str, Any] | None = None
        # No `with` block holds it yet.
        with ExitStack() as on_failure:
            # Interrupted inside, Popen would lose the process that it has started.
            with interrupts_deferred():
                self._scratch = on_failure.enter_context(ExitStack())
                self._folder = scratch = str(self._scratch.enter_context(scratch_folder()))
                # It would inherit this thread's mask, which OpenMP may have cut to one core.
                with running_on(allowed_cpus()):
                    self._output, self._process = _started(variables, scratch)
                on_failure.callback(self.close)
                replies = self._process.stdout
                threading.Thread(target=self._listen, args=(replies,), daemon=True).start()
            self._send([os.path.abspath(entry) for entry in sys.path])
            folders = [os.fspath(folder) for folder in writable] if confined else None
            self._send((None if cpus is None else sorted(cpus), scratch, folders))
            on_failure.pop_all()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        timeout: float | None = None,
        on_progress: Callable[[Any], object] | None = None,
    ) -> T:
        """Run a module-level function there. `on_progress` gets what it gives `serving.report`."""
        self.start(function, *arguments)
        value: T = self.result(timeout, on_progress)
        return value

    def start(self, function: Callable[..., Any], *arguments: Any) -> None:
        """The first half of `call`, for running several workers at once."""
        self._send((function, arguments))

    def result(
        self, timeout: float | None = None, on_progress: Callable[[Any], object] | None = None
    ) -> Any:
        try:
            kind, value = self._wait(timeout, on_progress)
        except BaseException:
            # Its answer would otherwise be taken for that of the next call.
            self.close()
            raise
        if kind == "error":
            raise TrialError(value[0]) from _Elsewhere(value[1])
        return value

    def has_answered(self, seconds: float) -> bool:
        """Waits that long at most. True if `result` would not have to."""
        if self._answer is None:
            with suppress(queue.Empty):
                self._answer = self._replies.get(timeout=seconds)
        return self._answer is not None or not self.alive

    def signal(self, number: int) -> None:
        if self.alive:
            with suppress(OSError):
                os.killpg(self._process.pid, number)

    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            # A process that has died but is not yet waited for has a size of 0.
            if self.alive and (size := psutil.Process(self._process.pid).memory_info().rss):
                return int(size)
        raise WorkerLost(self._cause_of_death())

    @interrupts_deferred()
    def close(self) -> None:
        """End the worker and whatever it started, such as DataLoader workers or compilers."""
        process = self._process
        if self._output.closed:
            return
        with suppress(OSError):
            kill_with_children(process.pid)
        process.kill()
        process.wait()
        self._output.close()
        self._scratch.close()
        with suppress(OSError):
            assert process.stdin is not None
            process.stdin.close()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _send(self, message: Any) -> None:
        if self._output.closed:
            raise WorkerLost(self._cause_of_death())
        content = pickle.dumps(message)
        # A dead worker is reported by the next wait, with its last output.
        with suppress(OSError):
            assert self._process.stdin is not None
            self._process.stdin.write(content)
            self._process.stdin.flush()

    def _listen(self, replies: IO[bytes]) -> None:
        cause = None
        try:
            with replies:
                while True:
                    self._replies.put(pickle.load(replies))
        except (EOFError, pickle.UnpicklingError):
            pass
        except Exception as error:
            cause = f"The answer of the worker process could not be read: {error!r}"
        self._replies.put(("ended", cause))

    def _wait(
        self, timeout: float | None, on_progress: Callable[[Any], object] | None
    ) -> tuple[str, Any]:
        started = unrefused = time.monotonic()
        while timeout is None or time.monotonic() - started < timeout:
            if not self.has_answered(0.2):
                # A client that swallows a refusal may try again for ever.
                if not (refusal := pending_refusal(self._folder)):
                    unrefused = time.monotonic()
                elif time.monotonic() - unrefused > _SECONDS_TO_REPORT:
                    raise WorkerLost(refusal)
                continue
            # A child of the worker may hold the pipe open after it has died.
            (kind, value), self._answer = self._answer or ("ended", None), None
            if kind == "ended":
                raise WorkerLost(value or self._cause_of_death())
            if kind in ("value", "error"):
                return kind, value
            if kind == "progress" and on_progress is not None:
                on_progress(value)
        raise WorkerLost(f"The worker process was stopped after {timeout:.3g} s without an answer.")

    def _cause_of_death(self) -> str:
        if self._output.closed:
            return "The worker process has ended."
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        code = self._process.returncode
        cause = f"ended with status {code}"
        if code is not None and code < 0:
            cause = f"was ended by signal {-code} ({signal.strsignal(-code)})"
            cause += ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _SHOWN_OUTPUT))
        output = self._output.read().decode(errors="replace").strip()
        return f"The worker process {cause}." + (f" Its last output: {output}" if output else "")


def _started(
    variables: Mapping[str, str | None], scratch: str
) -> "tuple[IO[bytes], subprocess.Popen[bytes]]":
    """The file that takes its output, and the process."""
    try:
        output = tempfile.TemporaryFile("a+b", dir=scratch)  # noqa: SIM115
        return output, subprocess.Popen(
            [sys.executable, "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            env={name: value for name, value in variables.items() if value is not None},
            # An interrupt meant for the kernel is ours to pass on.
            start_new_session=True,
        )
    except OSError as error:
        raise WorkerLost(f"A worker process could not be started: {error}") from error


class _Elsewhere(Exception):
    """Carries the worker's traceback as the cause of a TrialError."""
