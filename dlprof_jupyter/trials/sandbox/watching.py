"""Where the kernel cannot refuse writes: refuses what Python can see, and notices the rest."""

import os
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any

from dlprof_jupyter.trials.sandbox.places import Places
from dlprof_jupyter.trials.sandbox.wrappers import WRITING, unwrapped

_STANDARD = sysconfig.get_path("stdlib")
_PACKAGES = (
    sysconfig.get_path("purelib"),
    sysconfig.get_path("platlib"),
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
)
_MOST_ENTRIES = 1000
# For each event, where its paths are among the arguments, and the folders that they start from.
_CHANGES = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
}
_PROGRAMS = {"subprocess.Popen": 1, "os.system": 0, "os.posix_spawn": 1, "os.exec": 1}
_EVENTS = frozenset({"open", *_CHANGES, *_PROGRAMS})


def refuse_what_python_sees(places: Places) -> None:
    def check(path: Any, folder: int | None = None, follow: bool = False) -> None:
        path = os.fsdecode(path)
        if folder is not None and folder >= 0:
            path = os.path.join(f"/dev/fd/{folder}", path)
        parent, name = (path, "") if follow else os.path.split(path)
        real = os.path.normpath(os.path.join(unwrapped(os.path.realpath, parent), name))
        # tempfile announces its folder as the file that it opens.
        is_harmless = real.startswith("/memfd:") or (follow and os.path.isdir(real))
        if not places.allow(real) and not is_harmless:
            places.refuse(f"change {real}")

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        if event in _PROGRAMS and _is_users(sys._getframe(1)):
            command = arguments[_PROGRAMS[event]]
            words = command if isinstance(command, list | tuple) else [command]
            shown = " ".join(map(os.fsdecode, words))
            places.refuse(f"run `{shown}`, whose writes this system cannot contain")
        if event == "open" and arguments[2] & WRITING and not isinstance(arguments[0], int):
            check(arguments[0], follow=True)
        for path, folder in _CHANGES.get(event, ()):
            check(arguments[path], arguments[folder])

    sys.addaudithook(hook)


def _is_users(frame: FrameType | None) -> bool:
    """Libraries start compilers and ask the system about itself."""
    while frame is not None:
        name = frame.f_code.co_filename
        if name.startswith(_PACKAGES) or "-packages" in name:
            return False
        if not name.startswith((_STANDARD, "<frozen")):
            return True
        if name.endswith(("platform.py", "uuid.py", os.path.join("ctypes", "util.py"))):
            return False
        frame = frame.f_back
    return False


class Watch:
    """The files that a step names, and those in the folders that it names."""

    def __init__(self, places: Places, folder: str) -> None:
        self._places, self._folder = places, os.path.join(folder, "")
        self._states: dict[str, dict[str, tuple[int, int]]] = {}

    @property
    def has_files(self) -> bool:
        return bool(self._states)

    def add(self, texts: Iterable[str]) -> None:
        for text in filter(could_be_a_path, texts):
            path = os.path.realpath(text)
            # Other programs write to these all the time.
            busy = (os.sep, os.getcwd(), os.path.expanduser("~"), "/tmp", "/dev/shm")
            if path.startswith(self._folder) and path not in busy and not self._places.allow(path):
                self._states[path] = _state(path)

    def start_again(self) -> None:
        self._states = {path: _state(path) for path in self._states}

    def changed(self) -> str | None:
        for path, before in self._states.items():
            if (now := _state(path)) != before:
                self._states[path] = now
                return min(name for name, _ in now.items() ^ before.items())
        return None


def could_be_a_path(text: str) -> bool:
    if not 1 < len(text) < 1024 or not text.isprintable():
        return False
    named_like_one = os.sep in text or os.path.splitext(text)[1][1:].isalnum()
    return os.path.exists(text) or (named_like_one and os.path.isdir(os.path.dirname(text) or "."))


def _state(path: str) -> dict[str, tuple[int, int]]:
    paths, state = [path], {}
    if os.path.isdir(path):
        with suppress(OSError), os.scandir(path) as entries:
            paths = [entry.path for entry in islice(entries, _MOST_ENTRIES)]
    for one in paths:
        with suppress(OSError):
            status = os.stat(one)
            state[one] = status.st_mtime_ns, status.st_size
    return state
