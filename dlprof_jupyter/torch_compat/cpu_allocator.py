"""torch's own count of the CPU memory that tensors hold, over all threads.

The profiler is told only of its own thread's blocks. The allocator counts every thread's while a
flag is set, but offers the total to C++ alone.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from dlprof_jupyter.machine.allocator import serves

_PROBE_BYTES = 12_347
# The total follows a mutex and a hash table, whose sizes depend on the C++ library.
_WORDS = 14
_ERRORS_ONLY = 2


@cache
def allocates_with_glibc() -> bool:
    """On Arm Linux, torch 2.10 and later bring mimalloc."""
    return serves(lambda size: torch.UntypedStorage(size, device="cpu"))


@contextmanager
def counting_all_threads() -> Iterator[Callable[[], int] | None]:
    """Gives a function that reads the total, or None where this build of torch hides it."""
    try:
        library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
        counts = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage")
        log_level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
        reporter = library["_ZN3c1025profiledCPUMemoryReporterEv"]
    except (OSError, ValueError, AttributeError, StopIteration):
        yield None
        return
    reporter.restype = ctypes.c_void_p
    before = counts.value, log_level.value
    # It would log every block, and warn of those that are older than the count.
    log_level.value, counts.value = max(_ERRORS_ONLY, log_level.value), True
    try:
        yield _total_in(reporter())
    finally:
        counts.value, log_level.value = before


def _total_in(reporter: int) -> Callable[[], int] | None:
    """The word that follows a block of a known size. Other threads can spoil a try."""
    words = (ctypes.c_size_t * _WORDS).from_address(reporter)
    for _ in range(5):
        before = list(words)
        probe = torch.UntypedStorage(_PROBE_BYTES, device="cpu")
        grown = [n for n in range(_WORDS) if words[n] - before[n] == _PROBE_BYTES]
        del probe
        if len(grown) == 1:
            total = ctypes.c_size_t.from_address(
                reporter + grown[0] * ctypes.sizeof(words) // _WORDS
            )
            return lambda: total.value
    return None
