"""The cache of exports: a folder for each, under a digest of all that went into it."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from dlprof_jupyter.machine.store import cache_folder

T = TypeVar("T")

_RECORD = "record.json"
_OUR_NAMES = re.compile(r"[0-9a-f]{24}|unfinished-export-\w+")
_MOST_BYTES, _MOST_OF_THE_DISK = 20 << 30, 0.25
# What a search or a kernel has just made may not have been loaded yet.
_SPARED_SECONDS = 3600


def folder_for(key: str) -> Path:
    return cache_folder().absolute() / "exports-1" / key


def recalled(key: str, kind: type[T]) -> T | None:
    folder = folder_for(key)
    with suppress(OSError, msgspec.DecodeError):
        record = msgspec.json.decode((folder / _RECORD).read_bytes(), type=kind)
        os.utime(folder)
        return record
    return None


def stored(key: str, make: Callable[[Path], T]) -> T:
    """`make` fills a folder and returns its record. Others see the folder only once it is whole."""
    target = folder_for(key)
    target.parent.mkdir(parents=True, exist_ok=True)
    _make_room(target.parent)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix="unfinished-export-") as place:
        (folder := Path(place, key)).mkdir(mode=0o700)
        (folder / _RECORD).write_bytes(msgspec.json.encode(record := make(folder)))
        with suppress(FileNotFoundError):
            target.rename(Path(place, "replaced"))
        # Another kernel may have just done the same.
        with suppress(OSError):
            folder.rename(target)
    return record


def copy_files(source: Path, target: Path) -> None:
    """Readable as the user's other files are, since a server may run under another name."""
    target.mkdir(exist_ok=True)
    for file in (one for one in source.iterdir() if one.name != _RECORD):
        shutil.copyfile(file, target / file.name)


def _make_room(root: Path) -> None:
    with suppress(OSError):
        ours = (one for one in root.iterdir() if _OUR_NAMES.fullmatch(one.name))
        sizes = {
            folder: sum(file.stat().st_size for file in folder.rglob("*"))
            for folder in sorted(ours, key=lambda one: one.stat().st_mtime)
        }
        used = sum(sizes.values())
        limit = min(_MOST_BYTES, _MOST_OF_THE_DISK * (shutil.disk_usage(root).free + used))
        for folder, size in sizes.items():
            is_old = time.time() - folder.stat().st_mtime > _SPARED_SECONDS
            if is_old and (used > limit or folder.name.startswith("unfinished-")):
                shutil.rmtree(folder)
                used -= size
