"""A copy-on-write view of the file system: what the step writes lies in its scratch space."""

import errno
import os
import shutil
import time
from contextlib import suppress
from functools import lru_cache
from typing import NoReturn

from dlprof_jupyter.trials.sandbox.places import Places

_MOST_BYTES = 2 << 30
_NEWEST_KEPT = 4


class Overlay:
    """Takes the paths that the step uses, and gives those to use instead."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._root = os.path.join(places.scratch, "files")
        self._deleted: set[str] = set()
        self._ready: dict[str, str] = {}
        self._originals: set[str] = set()
        self._room = shutil.disk_usage(places.scratch).free // 4
        self._limit = min(_MOST_BYTES, self._room)
        self._next_trim = 0.0
        self.names: set[str] = set()
        """The last parts of all changed paths. Any other name is read without a look-up."""

    def covers(self, path: str) -> bool:
        return not self._places.allow(_entry(path))

    def to_read(self, path: str, follow: bool = True) -> str:
        real = self._resolved(path) if follow else _entry(path)
        if real in self._deleted:
            _fail(errno.ENOENT, path)
        copy = self._copy_of(real)
        if not os.path.lexists(copy) or (os.path.isdir(copy) and os.path.isdir(real)):
            return real if follow and os.path.islink(self._copy_of(_entry(path))) else path
        return copy

    def to_write(self, path: str, keep: bool = True) -> str:
        """`keep` is false if the old content is about to be thrown away."""
        self.trim()
        absolute = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        if absolute in self._ready:
            return self._ready[absolute]
        real = self._resolved(path)
        if self._places.allow(real) or absolute.startswith(("/proc/self/fd/", "/dev/fd/")):
            return path
        if os.path.isdir(self._seen(real)):
            _fail(errno.EISDIR, path)
        existing = self._seen(real) == real and os.path.exists(real)
        if existing and not os.path.isfile(real):
            self._places.refuse(f"write to {real}")
        copy = self._prepared(real, path)
        if existing and keep:
            self._copy(real, copy)
            self._originals.add(copy)
        self._ready[absolute] = copy
        return copy

    def to_make(self, path: str) -> str:
        """For a new folder or link."""
        real = _entry(path)
        if self._places.allow(real):
            return path
        if os.path.lexists(self._seen(real)):
            _fail(errno.EEXIST, path)
        self._ready.clear()
        return self._prepared(real, path)

    def listing(self, path: str) -> dict[str, str] | None:
        """Where each entry of a folder lies, or None if the step has not changed the folder."""
        real = self._resolved(path)
        if real in self._deleted:
            _fail(errno.ENOENT, path)
        if not os.path.isdir(copy := self._copy_of(real)):
            return None
        names = {*os.listdir(copy), *(os.listdir(real) if os.path.isdir(real) else ())}
        paths = {name: os.path.join(real, name) for name in names}
        return {name: self._seen(one) for name, one in paths.items() if one not in self._deleted}

    def remove(self, path: str, folder: bool) -> None:
        real = _entry(path)
        seen = self._seen(real)
        if not os.path.lexists(seen):
            _fail(errno.ENOENT, path)
        if folder != _is_folder(seen):
            _fail(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self._children(real):
            _fail(errno.ENOTEMPTY, path)
        self._drop(real)

    def remove_tree(self, path: str) -> None:
        real = _entry(path)
        if not _is_folder(seen := self._seen(real)):
            _fail(errno.ENOTDIR if os.path.lexists(seen) else errno.ENOENT, path)
        self._drop(real)

    def rename(self, source: str, target: str) -> None:
        old, new = _entry(source), _entry(target)
        if not os.path.lexists(seen := self._seen(old)):
            _fail(errno.ENOENT, source)
        if old == new:
            return
        if _is_folder(self._seen(new)) and (not _is_folder(seen) or self._children(new)):
            _fail(errno.ENOTEMPTY if _is_folder(seen) else errno.EISDIR, target)
        moved = new if self._places.allow(new) else self._prepared(new, target)
        if _is_folder(seen):
            os.makedirs(moved, exist_ok=True)
            for name in self._children(old):
                self.rename(os.path.join(old, name), os.path.join(new, name))
        elif self._places.allow(seen):
            shutil.move(seen, moved)
        else:
            self._copy(seen, moved)
        self._drop(old)

    def trim(self) -> None:
        """Empties the oldest files, since a step may save under a new name each time it runs."""
        started = time.monotonic()
        if started < self._next_trim:
            return
        files = []
        for top in (self._root, self._places.temporary):
            for folder, _, names in os.walk(top):
                for path in {os.path.join(folder, name) for name in names} - self._originals:
                    with suppress(OSError):
                        status = os.lstat(path)
                        files.append((status.st_mtime_ns, status.st_size, path))
        files.sort()
        total = sum(size for _, size, _ in files)
        for _, size, path in files[:-_NEWEST_KEPT]:
            if total > self._limit and size:
                # Not truncated, because it may be mapped. It stays, for the step to delete.
                with suppress(OSError):
                    os.remove(path)
                    open(path, "x").close()
                total -= size
        now = time.monotonic()
        self._next_trim = now + min(2, max(0.1, 200 * (now - started)))
        if total > self._room:
            largest = max(files, key=lambda file: file[1])[2].removeprefix(self._root)
            self._places.refuse(f"write more to {largest} than there is temporary room for")

    def _copy_of(self, real: str) -> str:
        return self._root + os.path.splitdrive(real)[1]

    def _seen(self, real: str) -> str:
        copy = self._copy_of(real)
        return copy if real in self._deleted or os.path.lexists(copy) else real

    def _resolved(self, path: str) -> str:
        """Follows links, the step's own among them."""
        real = _entry(path)
        for _ in range(40):
            if not os.path.islink(seen := self._seen(real)):
                return real
            real = _entry(os.path.join(os.path.dirname(real), os.readlink(seen)))
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)

    def _children(self, real: str) -> list[str]:
        listing = self.listing(real)
        return os.listdir(real) if listing is None else list(listing)

    def _prepared(self, real: str, path: str) -> str:
        if not os.path.isdir(self._seen(os.path.dirname(real))):
            _fail(errno.ENOENT, path)
        copy = self._copy_of(real)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        self._deleted.discard(real)
        self.names.update(real.split(os.sep), (os.path.basename(path), "", os.curdir, os.pardir))
        return copy

    def _copy(self, real: str, copy: str) -> None:
        if os.lstat(real).st_size > self._limit:
            self._places.refuse(f"open {real} for changes, and it is too large to copy")
        if os.path.lexists(copy):
            os.remove(copy)
        shutil.copyfile(real, copy, follow_symlinks=False)

    def _drop(self, real: str) -> None:
        self._ready.clear()
        if folder := _is_folder(self._seen(real)):
            for name in self._children(real):
                self._drop(os.path.join(real, name))
        is_own = self._places.allow(real)
        copy = real if is_own else self._prepared(real, real)
        with suppress(FileNotFoundError):
            (os.rmdir if folder else os.remove)(copy)
        self._originals.discard(copy)
        if not is_own and os.path.lexists(real):
            self._deleted.add(real)


def _entry(path: str) -> str:
    """The absolute path, with links resolved in all but its last part."""
    folder, name = os.path.split(path.rstrip(os.sep) or path)
    if not os.path.isabs(folder):
        folder = os.path.join(os.getcwd(), folder)
    return os.path.normpath(os.path.join(_real_folder(folder), name))


@lru_cache(maxsize=1024)
def _real_folder(folder: str) -> str:
    return os.path.realpath(folder)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _fail(code: int, path: str) -> NoReturn:
    raise OSError(code, os.strerror(code), path)
