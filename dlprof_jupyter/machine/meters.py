"""Running totals that the system keeps about this process. One that it lacks is left out."""

import os
import re
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from dlprof_jupyter.machine.cgroups import cgroup_folders, read_text
from dlprof_jupyter.machine.counters import Counters

if sys.platform != "win32":
    import resource

_TELLING_FLAGS = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_bf16", "bf16")
# What cgroups v2 and v1 call the time lost to a quota, and how many of their units make 1 ms.
_THROTTLED = {"throttled_usec": 1e3, "throttled_time": 1e6}


class Meters:
    """Made on the thread whose wait for a core is to be followed."""

    def __init__(self, counters: Counters, root: Path = Path("/")) -> None:
        self._counters = counters
        self._schedule = root / f"proc/self/task/{threading.get_native_id()}/schedstat"
        self._limited_groups = _limited_groups(root)

    def read(self) -> dict[str, float]:
        readings = {**process_usage(), **self._counters.read()}
        # A kernel that keeps no such figures prints zeros.
        running, queued, *_ = *read_text(self._schedule).split(), "0", "0"
        if running != "0":
            readings["queued_ms"] = int(queued) / 1e6
        for folder in self._limited_groups:
            for line in read_text(folder / "cpu.stat").splitlines():
                name, _, value = line.partition(" ")
                if name in _THROTTLED:
                    earlier = readings.get("throttled_ms", 0)
                    readings["throttled_ms"] = earlier + int(value) / _THROTTLED[name]
        return readings


def process_usage() -> dict[str, float]:
    if sys.platform == "win32":
        return {}
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return {
        "page_faults": usage.ru_minflt + usage.ru_majflt,
        "system_ms": usage.ru_stime * 1000,
        "voluntary_switches": usage.ru_nvcsw,
        "involuntary_switches": usage.ru_nivcsw,
    }


def peak_bytes() -> int:
    """The most memory that this process has held."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def process_cpu_ns() -> int:
    """Linux adds a running thread's time only every few milliseconds, or when its clock is read."""
    if sys.platform == "linux":
        with suppress(OSError):
            for thread in os.listdir("/proc/self/task"):
                with suppress(OSError):
                    # The id that pthread_getcpuclockid would give.
                    time.clock_gettime_ns(~int(thread) << 3 | 6)
    return time.process_time_ns()


def children_cpu_ms() -> float:
    """Of the child processes that have ended and of those still running."""
    process = psutil.Process()
    times = process.cpu_times()
    seconds = times.children_user + times.children_system
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return float(seconds * 1000)


@cache
def processor_flags() -> str | None:
    for line in read_text(Path("/proc/cpuinfo")).splitlines():
        if line.startswith(("flags", "Features")):
            return " ".join(flag for flag in _TELLING_FLAGS if flag in line.split())
    return None


def _limited_groups(root: Path) -> list[Path]:
    """The cgroups around this process that have ever been held to a quota period."""
    folders = cgroup_folders("cpu", root)
    return [one for one in folders if re.search(r"nr_periods [1-9]", read_text(one / "cpu.stat"))]


def faults_so_far() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().num_page_faults)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
