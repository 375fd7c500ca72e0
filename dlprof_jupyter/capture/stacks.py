"""Reads a thread's stack, and tells the user's code from installed code."""

import linecache
import re
import sys
import sysconfig
from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from dlprof_jupyter.capture.module_paths import is_library

_MOST_PLACES, _LONGEST_CODE = 50_000, 200
_INSTALLED = re.compile(r"[/\\](site-packages|dist-packages|transformers_modules)[/\\]")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_TYPED_IN = ("<ipython-input", "<stdin", "<python-input")
_BOOKKEEPING = ("dlprof_jupyter.capture.", "dlprof_jupyter.torch_compat.call_patches")


@dataclass(frozen=True, eq=False, slots=True)
class Place:
    """One frame. It hashes by identity, which keeps a look cheap."""

    module: str
    function: str
    file: str
    line: int

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_own(self) -> bool:
        return _is_own(self.module, self.file, self.function == "<module>")

    @property
    def code(self) -> str:
        return storable(linecache.getline(self.file, self.line).strip()[:_LONGEST_CODE])


Stack = tuple[Place, ...]
"""Innermost first."""


class StackReader:
    def __init__(self, outer: Container[FrameType] = ()) -> None:
        """A stack ends with the first of the `outer` frames."""
        self._outer = outer
        # Hashing a code object is slow. Holding it keeps its id from being used again.
        self._places: dict[tuple[int, int], tuple[Place, CodeType]] = {}

    def read(self, frame: FrameType | None) -> Stack:
        places, outer, stack = self._places, self._outer, []
        if len(places) > _MOST_PLACES:
            places.clear()
        while frame is not None:
            key = id(frame.f_code), frame.f_lasti
            if (known := places.get(key)) is None:
                code, module = frame.f_code, str(frame.f_globals.get("__name__"))
                place = Place(module, code.co_qualname, code.co_filename, _line_at(code, key[1]))
                known = places[key] = place, code
            stack.append(known[0])
            if frame in outer:
                break
            frame = frame.f_back
        return tuple(stack)


def without_profiler(stack: Stack) -> Stack:
    """Drops the wrappers around torch's calls, and all that recording called for itself."""
    kept: list[Place] = []
    for place in stack:
        if not place.module.startswith(_BOOKKEEPING):
            kept.append(place)
        elif not place.function.endswith("wrapper"):
            kept.clear()
    return tuple(kept)


def file_name(file: str) -> str:
    """`In [3]` for a cell, whose file has a number that means nothing to the user."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell and not hasattr(shell.compile, "format_code_name"):
        return _cell_in_ipython_7(shell, file) or storable(file)
    described = shell and shell.compile.format_code_name(file)
    return str(described[1]).replace("In[", "In [") if described else storable(file)


def _cell_in_ipython_7(shell: Any, file: str) -> str | None:
    """It keeps no numbers for its files, so this is the newest input with the same code."""
    if file not in vars(linecache).get("_ipython_cache", ()):
        return None
    code, history = "".join(linecache.getlines(file)).strip(), shell.history_manager
    inputs = list(enumerate(zip(history.input_hist_raw, history.input_hist_parsed, strict=False)))
    found = (
        n for n, (raw, parsed) in reversed(inputs) if raw.rstrip().endswith(code) or parsed == code
    )
    return next((f"In [{number}]" for number in found), None)


def position(place: Place) -> str:
    return f"{PurePath(file_name(place.file)).name}, line {place.line}"


def storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _line_at(code: CodeType, offset: int) -> int:
    """The frame itself may have moved on since its offset was read."""
    lines = (line for start, end, line in code.co_lines() if end > offset and line)
    return next(lines, code.co_firstlineno)


@lru_cache(maxsize=4096)
def _is_own(module: str, file: str, is_top_level: bool) -> bool:
    if _INSTALLED.search(file) or file.startswith(_STANDARD_LIBRARY) or is_library(module):
        return False
    # Generated functions, such as a dataclass's, have no source to show.
    return not file.startswith("<") or file.startswith(_TYPED_IN) or is_top_level
