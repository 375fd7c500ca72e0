"""glibc's allocator hands large blocks back to the system, and faults their pages in again."""

import ctypes
import platform

KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 46)}
"""The environment of a process that keeps what it has once used."""

KEEP_MEMORY_CODE = """\
import ctypes
libc = ctypes.CDLL(None)
libc.mallopt(-4, 0)  # M_MMAP_MAX: take large tensors from the heap
libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink the heap; a restart undoes both"""


def is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def keep_memory() -> None:
    if is_glibc():
        exec(KEEP_MEMORY_CODE, {})


def keeps_memory() -> bool:
    """Whether this process is set up so, however that came about. It asks the allocator itself."""
    if not is_glibc():
        return False
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.malloc.argtypes, libc.free.argtypes = [ctypes.c_size_t], [ctypes.c_void_p]
    # Above the largest mmap threshold, and too large for a hole in the heap. It is never touched.
    block = libc.malloc(1 << 30)
    libc.free(block)
    return bool(block) and block < libc.sbrk(0)
