"""Puts this process in the sandbox, and turns refusals into errors that name the file."""

import os
import pickletools
import re
import stat
import sys
import traceback
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.trials.sandbox import linux, watching, wrappers
from dlprof_jupyter.trials.sandbox.overlay import Overlay
from dlprof_jupyter.trials.sandbox.places import Places, is_within, refusal

_DENIED = re.compile("Permission denied|Read-only file system|readonly database|open database")
_SOURCES = (".py", ".c", ".cc", ".cpp", ".h", ".rs", ".so")
_WORD = re.compile(r"""[^\s'"\u2018\u2019`<>:,;()\[\]]+""")


class _Sandbox:
    def __init__(self, scratch: str, writable: Iterable[str]) -> None:
        self.places = places = Places(scratch, writable)
        self.overlay = Overlay(places)
        shared = linux.SHARED_MEMORY
        # A private one would show these read-only.
        in_use = any(is_within(path, shared) for path in places.writable)
        private = not in_use and linux.make_shared_memory_private()
        self.enforced = linux.restrict_files([*places.writable, shared])
        self.watch = None
        if not self.enforced or not private:
            self.watch = watching.Watch(places, shared if self.enforced else os.sep)
        self.output_read = 0


_sandbox: _Sandbox | None = None


def confine_files(scratch: str, writable: Iterable[str] = ()) -> None:
    """For good. Call it before any thread exists, and before torch is imported."""
    global _sandbox
    _sandbox = _Sandbox(scratch, writable)
    sys.dont_write_bytecode = True
    # Hugging Face then uses its cache without asking the hub first.
    os.environ.update(PYTHONDONTWRITEBYTECODE="1", HF_HUB_OFFLINE="1")
    wrappers.redirect_files(_sandbox.overlay, _sandbox.places)
    if not _sandbox.enforced:
        watching.refuse_what_python_sees(_sandbox.places)


def confine_network() -> None:
    """For good. Connections that are open, such as those among ranks, go on working."""
    assert _sandbox is not None
    linux.restrict_network()
    wrappers.refuse_connections(_sandbox.places)


@contextmanager
def refusals_raised() -> Iterator[None]:
    """Whatever the code inside made of a refusal, it comes out as a TrialError."""
    if _sandbox is not None and _sandbox.watch is not None:
        wrappers.unwrapped(_sandbox.watch.start_again)
    try:
        yield
    except Exception as error:
        _check(error)
        raise
    _check()


def watch_files_named_in(snapshot_path: str) -> None:
    """Does nothing where the kernel protects them."""
    if _sandbox is not None and _sandbox.watch is not None:
        with zipfile.ZipFile(snapshot_path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            operations = pickletools.genops(archive.read(name))
        texts = {text for _, text, _ in operations if isinstance(text, str)}
        wrappers.unwrapped(_sandbox.watch.add, texts)


def checked_before_repeats(step: Callable[..., Any]) -> Callable[..., Any]:
    """The step itself, unless it names files that only a check can protect."""
    if _sandbox is not None and _sandbox.watch is not None and _sandbox.watch.has_files:
        return _CheckedStep(step)
    return step


class _CheckedStep(partial[Any]):
    is_checked = False

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        result = super().__call__(*arguments, **named)
        # Only once, since later calls are timed. Each answer to the caller is checked as well.
        if not self.is_checked:
            self.is_checked = True
            _check()
        return result


def _check(error: Exception | None = None) -> None:
    if _sandbox is not None and (problem := wrappers.unwrapped(_problem, _sandbox, error)):
        raise TrialError(problem) from error


def _problem(sandbox: _Sandbox, error: BaseException | None) -> str | None:
    with suppress(TrialError):
        sandbox.overlay.trim()
    output = _new_output(sandbox)
    if message := sandbox.places.first_refusal():
        return message
    if sandbox.watch is not None and (path := sandbox.watch.changed()):
        return (
            f"{path} changed while a copy of the step ran. This system cannot keep native code "
            "from writing there, so the copy was stopped. Take the writing out of the step."
        )
    # Programs and native libraries tell of a refusal only in words.
    for line in filter(_DENIED.search, output.splitlines()):
        if path := _protected(sandbox, _words(line)):
            return refusal(f"write {path} ({line.strip()[:300]})")
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        error = error.__cause__ or error.__context__
    for one in reversed(seen):
        if _DENIED.search(text := f"{one} {getattr(one, 'stderr', None) or ''}".strip()):
            path = _protected(sandbox, _words(text)) or _protected(sandbox, _texts_near(one))
            if path:
                return refusal(f"write {path} ({text[:300]})")
    return None


def _words(text: str) -> list[str]:
    """Those most like a path come first."""
    return sorted(_WORD.findall(text), key=lambda word: os.sep not in word)


def _new_output(sandbox: _Sandbox) -> str:
    with suppress(OSError, AttributeError):
        status = os.fstat(2)
        start, sandbox.output_read = sandbox.output_read, status.st_size
        if stat.S_ISREG(status.st_mode) and status.st_size > start:
            return os.pread(2, 1 << 20, start).decode(errors="replace")
    return ""


def _protected(sandbox: _Sandbox, texts: Iterable[str]) -> str | None:
    """The first path among them that the user could write, and the copy cannot."""
    for text in filter(watching.could_be_a_path, texts):
        path = os.path.realpath(text)
        # Messages also name the program or the source file that speaks.
        is_program = path.endswith(_SOURCES) or (os.path.isfile(path) and os.access(path, os.X_OK))
        if sandbox.places.allow(path) or is_program or path.startswith("/sys/"):
            continue
        nearest = path if os.path.exists(path) else os.path.dirname(path)
        if os.access(nearest, os.W_OK) or is_within(path, linux.SHARED_MEMORY):
            return path
    return None


def _texts_near(error: BaseException) -> Iterator[str]:
    """What the frames that raised it hold, innermost first."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        used = [frame.f_globals.get(name) for name in code.co_names]
        for value in (*frame.f_locals.values(), *used, *code.co_consts):
            if isinstance(value, str | bytes | os.PathLike):
                yield os.fsdecode(value)
