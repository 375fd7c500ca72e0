"""Collects what oneDNN and MKL print.

Both print through C's `stdout` variable. Pointing that variable at a file in memory leaves
descriptor 1 alone, so Python's output, progress bars and subprocesses are not involved at all.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress

import torch

from dlprof_jupyter.base.c_streams import CStdout
from dlprof_jupyter.formats import verbose_lines
from dlprof_jupyter.torch_compat import library_verbosity as verbosity

_LINE = re.compile(rf"(?:{verbose_lines.MARKER.pattern})[^\n]*\n?")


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
        self._switches = ExitStack()
        self._onednn_level = self._mkl_level = 0
        self._missing = _obstacles()
        if self._stdout is not None:
            self._prime(self._stdout)

    @property
    def header(self) -> dict[str, str | int]:
        return _header

    @property
    def has_onednn(self) -> bool:
        return self._stdout is not None and "oneDNN" not in self._missing

    @property
    def has_mkl(self) -> bool:
        return self._stdout is not None and "MKL" not in self._missing

    def missing(self) -> list[str]:
        if self._stdout is None:
            return ["oneDNN and MKL calls are not shown: capturing them needs glibc or macOS."]
        return [f"{why}, so no {name} calls are shown." for name, why in self._missing.items()]

    def start(self) -> None:
        if self._stdout is not None:
            self._stdout.divert()
        if self.has_onednn:
            self._switches.enter_context(verbosity.onednn_logging(self._onednn_level))
        if self.has_mkl:
            self._switches.enter_context(verbosity.mkl_printing_to_stdout())
            self._switches.enter_context(verbosity.mkl_logging(self._mkl_level))

    def mkl_silenced(self) -> AbstractContextManager[None]:
        """Keeps products of our own out of the user's log."""
        return verbosity.mkl_logging(self._mkl_level, 0) if self.has_mkl else nullcontext()

    def position(self) -> int:
        return self._stdout.position() if self._stdout is not None else 0

    def stop(self) -> str:
        """The text since `start`, one character per byte. Other C output is passed on."""
        if self._stdout is None:
            return ""
        self._switches.close()
        text = _restore(self._stdout)
        if self.has_onednn:
            return text
        # What the user's own setting lets through is only a part of the calls.
        return _LINE.sub(lambda line: line[0] if "MKL_" in line[0] else " " * len(line[0]), text)

    def drop(self) -> None:
        """Stop without passing anything on, for a forked child: its parent will."""
        if self._stdout is not None:
            self._switches.close()
            self._stdout.abandon()

    def _prime(self, stdout: CStdout) -> None:
        """Learn the levels in force, which have no getter, and get the slow first line out."""
        with verbosity.onednn_choosing_timestamps():
            stdout.divert()
            try:
                with verbosity.mkl_printing_to_stdout():
                    self._call_both_libraries()
                before = _restore(stdout)
                self._onednn_level = 2 if ",create:cache" in before else int(",exec," in before)
                self._mkl_level = int("MKL_VERBOSE" in before)
                self.start()
                self._call_both_libraries()
            finally:
                text = self.stop()
        for line in (before + text).splitlines():
            _header.update(verbose_lines.header_facts(line))
        # A setting that is no longer in the environment, or a build without a log.
        for name, sign in (("oneDNN", ",exec,"), ("MKL", "MKL_VERBOSE")):
            if sign not in text:
                self._missing.setdefault(name, f"{name} prints nothing when its log is switched on")

    def _call_both_libraries(self) -> None:
        with torch.autocast("cpu", enabled=False):
            square = torch.ones(8, 8, dtype=torch.float32, device="cpu")
            # torch may be set to multiply float32 in oneDNN.
            if self.has_mkl:
                square.double().mm(square.double())
            if self.has_onednn:
                image = square[None, None]
                torch.mkldnn_convolution(image, image, None, (0, 0), (1, 1), (1, 1), 1)


def _obstacles() -> dict[str, str]:
    """Why a library's calls cannot be collected."""
    found = {}
    if not torch.backends.mkldnn.is_available():
        found["oneDNN"] = "This build of torch has no oneDNN"
    elif not verbosity.can_switch_onednn():
        found["oneDNN"] = f"This build of torch cannot set {verbosity.onednn_setting()} aside"
    if not torch.backends.mkl.is_available():
        found["MKL"] = "This build of torch has no MKL"
    elif not verbosity.can_switch_mkl():
        found["MKL"] = "This build of torch cannot set MKL_VERBOSE_OUTPUT_FILE aside"
    return found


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
