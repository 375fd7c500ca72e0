"""Where a copy may write, and the record of what it was refused."""

import getpass
import glob
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.machine.store import cache_folder

_REFUSALS = "refused"
_DEVICES = ("null", "zero", "full", "*random", "nvidia*", "dri", "kfd", "dxg", "accel")


class Places:
    def __init__(self, scratch: str, others: Iterable[str] = ()) -> None:
        self.scratch = os.path.realpath(scratch)
        self.temporary = os.path.join(self.scratch, "t")
        os.makedirs(self.temporary, exist_ok=True)
        devices = [path for name in _DEVICES for path in glob.glob(f"/dev/{name}")]
        folders = [self.scratch, *map(os.path.realpath, others), *_caches()]
        self.writable = [*folders, *devices, "/proc", "/dev/fd", os.devnull]
        self._prefixes = tuple(os.path.join(path, "") for path in self.writable)
        # A file, so that it also takes what a forked DataLoader worker is refused.
        path = os.path.join(self.scratch, _REFUSALS)
        self._refusals = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)

    def allow(self, absolute_path: str) -> bool:
        return (absolute_path + os.sep).startswith(self._prefixes)

    def refuse(self, attempt: str) -> NoReturn:
        """Not an OSError, which clients would retry. It is kept in case the step swallows it."""
        message = refusal(attempt)
        os.write(self._refusals, message.encode(errors="replace") + b"\0")
        raise TrialError(message)

    def first_refusal(self) -> str | None:
        if not os.fstat(self._refusals).st_size:
            return None
        message = pending_refusal(self.scratch)
        os.ftruncate(self._refusals, 0)
        return message


def pending_refusal(scratch: str) -> str | None:
    """The first that the process with this scratch space has not reported yet."""
    with suppress(OSError), open(os.path.join(scratch, _REFUSALS), "rb") as file:
        return file.read(4096).partition(b"\0")[0].decode(errors="replace") or None
    return None


def refusal(attempt: str) -> str:
    return (
        f"The step tried to {attempt}. It runs here as a copy, which may not change your files "
        "or open connections. Take that out of the step."
    )


def is_within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _caches() -> list[str]:
    """Those that native code fills. What Python writes to any other goes to the scratch space."""
    setting = os.environ.get
    home, temporary = os.path.expanduser("~"), tempfile.gettempdir()
    root = setting("XDG_CACHE_HOME") or f"{home}/.cache"
    # Inductor keeps precompiled headers in its default folder, whatever is set.
    inductor = f"{temporary}/torchinductor_{_user()}"
    needed = [
        str(cache_folder()),
        inductor,
        setting("TORCHINDUCTOR_CACHE_DIR") or inductor,
        setting("TORCH_EXTENSIONS_DIR") or f"{root}/torch_extensions",
    ]
    for folder in needed:
        with suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    hugging_face = setting("HF_HOME") or f"{root}/huggingface"
    optional = [
        setting("HF_HUB_CACHE") or f"{hugging_face}/hub",
        setting("HF_DATASETS_CACHE") or f"{hugging_face}/datasets",
        setting("HF_MODULES_CACHE") or f"{hugging_face}/modules",
        (setting("TORCH_HOME") or f"{root}/torch") + "/hub",
        setting("TRITON_CACHE_DIR") or f"{home}/.triton",
        setting("CCACHE_DIR") or f"{root}/ccache",
        f"{home}/.ccache",
    ]
    # A cache that is set to the project's own folder would open all of it.
    precious = [os.path.realpath(path) for path in (home, temporary, os.curdir)]
    found = {os.path.realpath(os.path.expanduser(path)) for path in needed + optional}
    return [
        folder
        for folder in found
        if os.path.isdir(folder) and not any(is_within(path, folder) for path in precious)
    ]


def _user() -> str:
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, ImportError, OSError):
        return f"uid_{os.getuid()}" if hasattr(os, "getuid") else "unknown_user"
