"""Which CPUs this process may use, when OpenMP may have bound its main thread to one of them."""

import ctypes
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dlprof_jupyter.machine.cgroups import read_text

BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "KMP_AFFINITY", "GOMP_CPU_AFFINITY")


def allowed_cpus() -> set[int]:
    """The process's affinity mask, as it was before OpenMP bound any thread."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cpus = os.sched_getaffinity(os.getpid())
    if len(cpus) == os.cpu_count():
        return cpus
    # A runtime draws its places from the mask that it found, so they respect taskset.
    places = list(_openmp_places())
    if cpus in places:
        # The kernel leaves out what a cpuset has taken away since.
        with running_on(cpus.union(*places)):
            return os.sched_getaffinity(0)
    if any(name in os.environ for name in BINDING_VARIABLES):
        # A runtime that cannot be asked has left its threads on the other CPUs.
        for thread in Path("/proc/self/task").glob("*"):
            with suppress(OSError):
                cpus |= os.sched_getaffinity(int(thread.name))
    return cpus


@contextmanager
def running_on(cpus: Iterable[int]) -> Iterator[None]:
    """Moves the calling thread there for a while. Processes that it starts inherit that mask."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    try:
        with suppress(OSError):
            os.sched_setaffinity(0, cpus)
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)


def _openmp_places() -> Iterator[set[int]]:
    # Each wheel's own copy of GNU's runtime binds as it loads. Of Intel's and LLVM's only the one
    # in force is asked, since waking a second one aborts the process.
    copies = re.findall(r"/.*/libgomp[^/\n]*", read_text(Path("/proc/self/maps")))
    for path in (None, *set(copies)):
        with suppress(OSError, AttributeError):
            runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
            seen: set[int] = set()
            for place in range(runtime.omp_get_num_places()):
                cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, cpus)
                yield set(cpus)
                seen.update(cpus)
                # GOMP_CPU_AFFINITY may list more than taskset allowed. Only that number is kept.
                if len(seen) >= runtime.omp_get_num_procs():
                    break
