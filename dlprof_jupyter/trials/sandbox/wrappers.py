"""Leads Python's file functions and the usual native writers through the overlay, and refuses
connections by name. An audit hook would do some of this, but it also runs for every `id()`."""

import builtins
import inspect
import io
import os
import shutil
import socket
import sqlite3
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from dlprof_jupyter.trials.sandbox.overlay import Overlay
from dlprof_jupyter.trials.sandbox.places import Places

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

Function = Callable[..., Any]

# By module: the function, the place and name of its path, and whether it writes.
_NATIVE = {
    "torch.serialization": [("save", 1, "f", True), ("load", 0, "f", False)],
    "torch.jit._serialization": [("load", 0, "f", False)],
    "torch.jit._script": [
        ("ScriptModule.save", 1, "f", True),
        ("RecursiveScriptModule.save", 1, "f", True),
    ],
    "safetensors": [("serialize_file", 1, "filename", True), ("safe_open", 0, "filename", False)],
    "tokenizers": [("Tokenizer.save", 1, "path", True)],
}


class _Thread(threading.local):
    in_overlay = False


_thread = _Thread()
_overlay: Overlay


def unwrapped(function: Function, *arguments: Any) -> Any:
    """Calls it with the real file system in view."""
    before, _thread.in_overlay = _thread.in_overlay, True
    try:
        return function(*arguments)
    finally:
        _thread.in_overlay = before


def redirect_files(overlay: Overlay, places: Places) -> None:
    global _overlay
    _overlay = overlay
    _wrap(builtins, "open", _open, "file")
    vars(io)["open"] = builtins.open
    # These took the original when they were imported.
    for module, name in (("bz2", "_builtin_open"), ("tarfile", "bltn_open")):
        if module in sys.modules:
            setattr(sys.modules[module], name, builtins.open)
    _wrap(os, "open", _open_descriptor, "path")
    for name in ("stat", "access", "listxattr", "getxattr"):
        _wrap(os, name, _read, "path")
    for name in ("lstat", "readlink"):
        _wrap(os, name, partial(_read, follow=False), "path")
    for name in ("chmod", "chown", "utime", "setxattr", "removexattr"):
        _wrap(os, name, _set_metadata, "path")
    for name in ("remove", "unlink", "rmdir"):
        _wrap(os, name, partial(_remove, name == "rmdir"), "path")
    for name in ("rename", "replace"):
        _wrap(os, name, _rename, "src")
    _wrap(os, "mkdir", _make_folder, "path")
    _wrap(os, "truncate", _truncate, "path")
    _wrap(os, "symlink", _symlink, "src")
    _wrap(os, "link", _link, "src")
    _wrap(os, "listdir", _list, "path")
    _wrap(os, "scandir", _scan, "path")
    _wrap(shutil, "rmtree", _remove_tree, "path")
    _wrap(sqlite3, "connect", _open_database, "database")
    vars(sqlite3.dbapi2)["connect"] = sqlite3.connect
    _redirect_temporary_files(places.temporary)
    sys.meta_path.insert(0, _AfterImport())
    for name in _NATIVE.keys() & sys.modules.keys():
        _patch(sys.modules[name])


def refuse_connections(places: Places) -> None:
    def guarded(original: Function, least: int) -> Function:
        @wraps(original)
        def method(self: socket.socket, *arguments: Any) -> Any:
            if len(arguments) >= least and (address := arguments[-1]) is not None:
                if isinstance(address, tuple):
                    places.refuse(f"connect to {address[0]}:{address[1]}")
                # DataLoader workers hand their tensors over through a socket of their own.
                name = os.fsdecode(address)
                if "\0" in name or not places.allow(os.path.realpath(name)):
                    places.refuse(f"connect to {name.replace(chr(0), '@')}")
            return original(self, *arguments)

        return method

    for name, least in {"connect": 1, "connect_ex": 1, "sendto": 2, "sendmsg": 4}.items():
        if hasattr(socket.socket, name):
            setattr(socket.socket, name, guarded(getattr(socket.socket, name), least))
    look_up = socket.getaddrinfo

    @wraps(look_up)
    def getaddrinfo(host: Any, port: Any, *others: Any, **named: Any) -> Any:
        # Clients ask this first, and the question itself would leave the machine.
        if host and port:
            places.refuse(f"connect to {os.fsdecode(host)}:{port}")
        return look_up(host, port, *others, **named)

    socket.getaddrinfo = getaddrinfo


def _wrap(owner: Any, name: str, handler: Function, keyword: str, place: int = 0) -> None:
    """`handler` gets a function that takes the path first, the path, and what follows it."""
    original = getattr(owner, name, None)
    if original is None:
        return

    def wrapper(*arguments: Any, **named: Any) -> Any:
        path = arguments[place] if len(arguments) > place else named.get(keyword, os.curdir)
        if (
            _thread.in_overlay
            or not isinstance(path, str | bytes | os.PathLike)
            or (named and any(key.endswith("dir_fd") and named[key] is not None for key in named))
        ):
            return original(*arguments, **named)
        named.pop(keyword, None)
        function = partial(original, *arguments[:place]) if place else original
        if len(arguments) < place:
            function = lambda path, **named: original(*arguments, **{keyword: path}, **named)  # noqa: E731
        return handler(function, path, *arguments[place + 1 :], **named)

    stand_in = _like(original, wraps(original, updated=())(wrapper))
    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if original in able:
            able.add(stand_in)
    setattr(owner, name, stand_in)
    # Pickle finds what the user took with `from os import remove` as `posix.remove`.
    home = sys.modules.get(getattr(original, "__module__", None) or "")
    if getattr(home, name, None) is original:
        setattr(home, name, stand_in)


def _like(original: Any, wrapper: Function) -> Any:
    if inspect.isclass(original):
        # Such a name is also used in annotations and in `isinstance`.
        behaviour = {
            "__call__": staticmethod(wrapper),
            "__instancecheck__": lambda _, value: isinstance(value, original),
        }
        return type("Wrapped", (type,), behaviour)(original.__name__, (), {})
    return _BuiltIn(wrapper) if inspect.isbuiltin(original) else wrapper


class _BuiltIn(staticmethod):  # type: ignore[type-arg]
    """Like a built-in, it does not become a method when a class keeps it."""

    def __reduce__(self) -> str:
        return self.__func__.__name__


def _ask(question: Function, path: Any, *others: Any) -> Any:
    name = os.fsdecode(path)
    answer = unwrapped(question, name, *others)
    return path if answer == name else answer


def _to_read(path: Any, follow: bool = True) -> Any:
    if _overlay.names and os.fsdecode(path).rpartition(os.sep)[2] in _overlay.names:
        return _ask(_overlay.to_read, path, follow)
    return path


def _read(original: Function, path: Any, *others: Any, follow: bool = True, **named: Any) -> Any:
    try:
        path = _to_read(path, follow and named.get("follow_symlinks", True))
    except FileNotFoundError:
        if original.__name__ == "access":
            return False
        raise
    return original(path, *others, **named)


def _write(original: Function, path: Any, *others: Any, **named: Any) -> Any:
    return original(_ask(_overlay.to_write, path, False), *others, **named)


def _open(original: Function, path: Any, mode: str = "r", *others: Any, **named: Any) -> Any:
    if named.get("opener"):
        # It calls os.open itself, and tempfile's does so with another path.
        return original(path, mode, *others, **named)
    if "r" in mode and "+" not in mode:
        actual = _to_read(path)
    else:
        actual = _ask(_overlay.to_write, path, "w" not in mode)
    file = original(actual, mode, *others, **named)
    if actual is not path:
        raw: Any = getattr(file, "buffer", file)
        getattr(raw, "raw", raw).name = os.fspath(path)
    return file


def _open_descriptor(original: Function, path: Any, flags: int, *others: Any, **named: Any) -> Any:
    if not flags & WRITING:
        return original(_to_read(path), flags, *others, **named)
    if flags & getattr(os, "O_DIRECTORY", 0):
        # A file without a name, which may as well lie in our own folder.
        return original(os.environ["TMPDIR"], flags, *others, **named)
    keep = bool(flags & os.O_EXCL or not flags & os.O_TRUNC or not flags & os.O_CREAT)
    return original(_ask(_overlay.to_write, path, keep), flags, *others, **named)


def _truncate(original: Function, path: Any, length: int) -> None:
    original(_ask(_overlay.to_write, path), length)


def _make_folder(original: Function, path: Any, *others: Any, **named: Any) -> None:
    original(_ask(_overlay.to_make, path), *others, **named)


def _set_metadata(original: Function, path: Any, *others: Any, **named: Any) -> None:
    if _ask(_overlay.covers, os.path.realpath(path)):
        os.lstat(path)
    else:
        original(path, *others, **named)


def _remove(folder: bool, original: Function, path: Any, **named: Any) -> None:
    if _ask(_overlay.covers, path):
        _ask(_overlay.remove, path, folder)
    else:
        original(path)


def _remove_tree(
    original: Function, path: Any, ignore_errors: bool = False, *others: Any, **named: Any
) -> None:
    if not _ask(_overlay.covers, path):
        unwrapped(partial(original, path, ignore_errors, *others, **named))
    elif not ignore_errors or os.path.isdir(path):
        _ask(_overlay.remove_tree, path)


def _rename(original: Function, source: Any, dst: Any, **named: Any) -> None:
    if _ask(_overlay.covers, source) or _ask(_overlay.covers, dst):
        _ask(_overlay.rename, source, os.fsdecode(dst))
    else:
        original(source, dst)


def _symlink(original: Function, source: Any, dst: Any, *others: Any, **named: Any) -> None:
    original(source, _ask(_overlay.to_make, dst), *others, **named)


def _link(original: Function, source: Any, dst: Any, **named: Any) -> None:
    # A second name for the real file would be a way to write to it.
    original(_ask(_overlay.to_write, source), _ask(_overlay.to_make, dst), **named)


def _list(original: Function, path: Any) -> Any:
    listing = _ask(_overlay.listing, path) if _overlay.names else None
    if listing is None:
        return original(path)
    return [os.fsencode(name) if isinstance(path, bytes) else name for name in listing]


def _scan(original: Function, path: Any) -> Any:
    listing = _ask(_overlay.listing, path) if _overlay.names else None
    return original(path) if listing is None else _Entries(path, _list(original, path))


class _DirEntry:
    """Stands for os.DirEntry, which cannot be made."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries(Iterator[_DirEntry]):
    def __init__(self, folder: Any, names: list[Any]) -> None:
        self._entries = (_DirEntry(folder, name) for name in names)
        self.close = self._entries.close

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _redirect_temporary_files(folder: str) -> None:
    """`gettempdir()` stays, since the user's data and Inductor's cache are found through it."""
    shared, choose = tempfile.gettempdir(), vars(tempfile)["_sanitize_params"]

    def choose_ours(prefix: Any, suffix: Any, place: Any) -> Any:
        prefix, suffix, place, kind = choose(prefix, suffix, place)
        if os.fsdecode(place) == shared:
            place = folder if kind is str else os.fsencode(folder)
        return prefix, suffix, place, kind

    vars(tempfile)["_sanitize_params"] = choose_ours
    os.environ["TMPDIR"] = folder


def _open_database(original: Function, database: Any, *others: Any, **named: Any) -> Any:
    path, query = os.fsdecode(database), None
    if path.startswith("file:"):
        address = urlsplit(path)
        path, query = unquote(address.path), address.query
    options = (query or "").split("&")
    if path in ("", ":memory:") or "mode=memory" in options:
        return original(database, *others, **named)
    if ("mode=ro" in options or "immutable=1" in options) and not _uses_a_log(path):
        actual = _to_read(path)
    else:
        if _to_read(path) is path:
            # What was committed last may still be in these.
            for companion in filter(os.path.exists, (f"{path}-wal", f"{path}-journal")):
                _ask(_overlay.to_write, companion)
        actual = _ask(_overlay.to_write, path)
    return original(actual if query is None else f"file:{quote(actual)}?{query}", *others, **named)


def _uses_a_log(database: str) -> bool:
    """In write-ahead mode, even a reader makes files beside the database."""
    with suppress(OSError), open(database, "rb") as file:
        return file.read(19)[18:] == b"\2"
    return False


def _patch(module: ModuleType) -> None:
    for name, place, keyword, writes in _NATIVE[module.__name__]:
        holder, _, name = name.rpartition(".")
        owner = getattr(module, holder, None) if holder else module
        _wrap(owner, name, _write if writes else _read, keyword, place)


class _AfterImport:
    """Patches a module before any other can take a name from it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _NATIVE else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch(module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec
