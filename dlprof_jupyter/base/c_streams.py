"""Catches what C code prints.

In a notebook the real streams are pipes that a Python thread empties. So whatever may wait for
one of them, or for a thread that is writing to one, must let go of the interpreter lock.
"""

import ctypes
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

_LINE_BUFFERED = 1
_POINTER = ctypes.sizeof(ctypes.c_void_p)


def scratch_file() -> IO[bytes]:
    # Linux is not enough: conda builds Python without it.
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("dlprof"), "r+b")
    return tempfile.TemporaryFile()


@contextmanager
def held_back(descriptor: int, edit: Callable[[bytes], bytes] = bytes) -> Iterator[None]:
    """Inside, no thread waits for descriptor 1 or 2. What they wrote is passed on afterwards."""
    try:
        real = os.dup(descriptor)
    except OSError:
        yield
        return
    with scratch_file() as held:
        os.dup2(held.fileno(), descriptor)
        try:
            _wait_for_writers(descriptor)
            yield
        finally:
            os.dup2(real, descriptor)
            os.close(real)
            _wait_for_writers(descriptor)
            held.seek(0)
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(edit(held.read()))


def _wait_for_writers(descriptor: int) -> None:
    with suppress(OSError, TypeError, ValueError):
        _libc().fflush(_original_streams()[descriptor])


@functools.cache
def _original_streams() -> dict[int, ctypes.c_void_p]:
    """C++ goes on using these, whatever C's variables are set to."""
    names = {1: "stdout", 2: "stderr"}
    return {number: ctypes.c_void_p(_stream(name).value) for number, name in names.items()}


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None)


def _stream(name: str) -> ctypes.c_void_p:
    return ctypes.c_void_p.in_dll(_libc(), f"__{name}p" if sys.platform == "darwin" else name)


class CStdout:
    """Points C's `stdout` variable at a stream of ours, which leaves descriptor 1 alone.

    The stream is never closed, and writes to descriptor 1 while it is not in use: another thread
    may be inside printf at any time, and a library's logger may have kept the pointer.
    """

    def __init__(self) -> None:
        libc = _libc()
        if sys.platform != "darwin" and not hasattr(libc, "gnu_get_libc_version"):
            raise OSError("stdout can be assigned only under glibc and on macOS")
        _original_streams()  # Noted before the variable changes.
        self._variable = _stream("stdout")
        self._real: int | None = None
        self._file = os.open(os.devnull, os.O_RDWR)
        libc.fdopen.restype = ctypes.c_void_p
        address = libc.fdopen(self._file, b"w")
        self._ours = ctypes.c_void_p(address)
        libc.setvbuf(self._ours, None, _LINE_BUFFERED, ctypes.c_size_t(4096))
        # The descriptor's place in a FILE is part of each system's binary interface.
        self._target = (
            ctypes.c_short.from_address(address + _POINTER + 10)
            if sys.platform == "darwin"
            else ctypes.c_int.from_address(address + 14 * _POINTER)
        )
        if self._target.value != self._file:
            raise OSError("FILE has an unknown layout")
        self._target.value = 1
        # This one never waits, and is called too often to invite a switch of threads.
        self._seek = ctypes.PyDLL(None).lseek
        self._seek.restype = ctypes.c_long
        self._seek.argtypes = (ctypes.c_int, ctypes.c_long, ctypes.c_int)

    def divert(self) -> None:
        # A new file each time, so that a forked child never shares one.
        with scratch_file() as file:
            os.dup2(file.fileno(), self._file, inheritable=False)
        self._target.value = self._file
        _libc().fflush(self._ours)
        self._real, self._variable.value = self._variable.value, self._ours.value

    def position(self) -> int:
        return int(self._seek(self._file, 0, os.SEEK_CUR))

    def restore(self) -> bytes:
        """Gives what was printed since `divert`."""
        if self._real is None:
            return b""
        _libc().fflush(self._ours)
        self.abandon()
        # Waits for a thread that is still writing to the file.
        _libc().fflush(self._ours)
        with open(self._file, "r+b", closefd=False) as file:
            file.seek(0)
            text = file.read()
            file.truncate(0)
        return text

    def abandon(self) -> None:
        if self._real is not None:
            self._variable.value, self._real = self._real, None
            self._target.value = 1

    def print(self, text: bytes) -> None:
        _libc().fwrite(text, ctypes.c_size_t(1), ctypes.c_size_t(len(text)), self._variable)
        _libc().fflush(self._variable)
