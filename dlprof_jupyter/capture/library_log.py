"""Collects what oneDNN and MKL print.

Both print through C's `stdout` variable. Pointing that variable at a file in memory leaves
descriptor 1 alone, so Python's output, progress bars and subprocesses are not involved at all.
"""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import suppress

import torch

from dlprof_jupyter.base.c_streams import CStdout
from dlprof_jupyter.formats import verbose_lines
from dlprof_jupyter.torch_compat.library_verbosity import set_library_verbosity

_LINE = re.compile(rf"(?:{verbose_lines.MARKER.pattern})[^\n]*\n?")
_EXEC_AND_CREATE = 2


@functools.cache
def _c_stdout() -> CStdout | None:
    try:
        return CStdout()
    except (OSError, TypeError, ValueError, AttributeError):
        return None


# Each library prints its header once per process.
_header: dict[str, str | int] = {}


class LibraryLog:
    def __init__(self) -> None:
        self._stdout = _c_stdout()
        self._levels_before = (0, 0)
        self.has_onednn = self._stdout is not None and torch.backends.mkldnn.is_available()
        self.has_mkl = self._stdout is not None and torch.backends.mkl.is_available()
        if self._stdout is not None:
            self._prime(self._stdout)

    @property
    def header(self) -> dict[str, str | int]:
        return _header

    def missing(self) -> list[str]:
        if self._stdout is None:
            return ["oneDNN and MKL calls are not shown: capturing them needs glibc or macOS."]
        return [
            f"This build of torch has no {library}, so no {library} calls are shown."
            for library, present in (("oneDNN", self.has_onednn), ("MKL", self.has_mkl))
            if not present
        ]

    def start(self) -> None:
        if self._stdout is not None:
            self._stdout.divert()
            set_library_verbosity(_EXEC_AND_CREATE, 1)

    def position(self) -> int:
        return self._stdout.position() if self._stdout is not None else 0

    def stop(self) -> str:
        """The text since `start`, one character per byte. Other C output is passed on."""
        if self._stdout is None:
            return ""
        set_library_verbosity(*self._levels_before)
        return _restore(self._stdout)

    def drop(self) -> None:
        """Stop without passing anything on, for a forked child: its parent will."""
        if self._stdout is not None:
            set_library_verbosity(*self._levels_before)
            self._stdout.abandon()

    def _prime(self, stdout: CStdout) -> None:
        """Learn the levels in force, which have no getter, and get the slow first line out."""
        # oneDNN reads this once, when it first prints a call.
        previous = os.environ.get("ONEDNN_VERBOSE_TIMESTAMP")
        os.environ["ONEDNN_VERBOSE_TIMESTAMP"] = "1"
        stdout.divert()
        try:
            _call_both_libraries()
            before = _restore(stdout)
            onednn = 2 if ",create:" in before else int(",exec," in before)
            self._levels_before = (onednn, int("MKL_VERBOSE" in before))
            self.start()
            _call_both_libraries()
        finally:
            text = self.stop()
            if previous is None:
                del os.environ["ONEDNN_VERBOSE_TIMESTAMP"]
            else:
                os.environ["ONEDNN_VERBOSE_TIMESTAMP"] = previous
        for line in (before + text).splitlines():
            _header.update(verbose_lines.header_facts(line))


def _restore(stdout: CStdout) -> str:
    text = stdout.restore().decode("latin-1")
    if others := _LINE.sub("", text):
        stdout.print(others.encode("latin-1"))
    return text


def count_lines(text: str) -> int:
    return sum(1 for _ in _LINE.finditer(text))


def timed_lines(text: str) -> Iterator[tuple[int, verbose_lines.Timed]]:
    """Each timed line, with its position in the text."""
    for match in _LINE.finditer(text):
        with suppress(verbose_lines.DamagedLine):
            if timed := verbose_lines.parse(match[0].rstrip()):
                yield match.start(), timed


def _call_both_libraries() -> None:
    with torch.autocast("cpu", enabled=False):
        square = torch.ones(8, 8, dtype=torch.float32, device="cpu")
        square.mm(square)
        if torch.backends.mkldnn.is_available():
            torch.mkldnn_convolution(
                square[None, None], square[None, None], None, (0, 0), (1, 1), (1, 1), 1
            )
