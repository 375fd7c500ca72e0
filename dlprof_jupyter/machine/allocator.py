"""glibc's allocator hands large blocks back to the system, and faults their pages in again."""

import ctypes
import platform
from collections.abc import Callable

# Threads other than the main one allocate from heaps of this size. glibc unmaps an empty one,
# whatever the trim threshold, unless the padding is as large. A larger block is always mapped anew.
_THREAD_HEAP = 64 << 20
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
# Above the largest mmap threshold, and within a thread's heap.
_PROBE = 60 << 20

KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 46),
    "MALLOC_TOP_PAD_": str(_THREAD_HEAP),
}
"""The environment of a process that keeps what it has once used."""

_seen_to_keep = False


class _MallocInfo(ctypes.Structure):
    """`mallinfo`, which every glibc has. Its fields wrap at 4 GiB, so only differences count."""

    _fields_ = (
        ("heaps", ctypes.c_int),
        ("_before", ctypes.c_int * 3),
        ("mapped", ctypes.c_int),
        ("_between", ctypes.c_int * 2),
        ("in_use", ctypes.c_int),
        ("_after", ctypes.c_int * 2),
    )


def is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def serves(allocate: Callable[[int], object]) -> bool:
    """Whether what this allocates comes from glibc, and not from an allocator such as mimalloc."""
    if not is_glibc():
        return False
    libc = ctypes.PyDLL(None)
    libc.mallinfo.restype = _MallocInfo
    before, _held, after = libc.mallinfo(), allocate(_PROBE), libc.mallinfo()
    grown = after.in_use + after.mapped - before.in_use - before.mapped
    return ctypes.c_int(grown).value > _PROBE / 2


def keep_memory() -> None:
    """For all threads, present and future. Only a restart undoes it."""
    if is_glibc():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_TOP_PAD, _THREAD_HEAP)


def keeps_memory() -> bool:
    """Whether this process is set up so, however that came about. It asks the allocator itself."""
    global _seen_to_keep
    # Each yes costs address space.
    _seen_to_keep = _seen_to_keep or (is_glibc() and _heaps_grow_for_good())
    return _seen_to_keep


def _heaps_grow_for_good() -> bool:
    """Takes blocks, never touched, until the holes are used up and the heaps have had to grow."""
    libc = ctypes.PyDLL(None)
    libc.malloc.restype, libc.mallinfo.restype = ctypes.c_void_p, _MallocInfo
    libc.malloc.argtypes, libc.free.argtypes = [ctypes.c_size_t], [ctypes.c_void_p]

    def rose(before: int, after: int, blocks: float) -> bool:
        return ctypes.c_int(after - before).value > blocks * _PROBE

    start = now = libc.mallinfo()
    blocks = []
    try:
        while not rose(start.heaps, now.heaps, 1.5):
            blocks.append(libc.malloc(_PROBE))
            before, now = now, libc.mallinfo()
            if not rose(before.in_use, now.in_use, 0.5):
                return False
    finally:
        for block in blocks:
            libc.free(block)
    return not rose(libc.mallinfo().heaps, now.heaps, 0.5)
