"""How many cores this process can really use, and what sets that limit."""

import math
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import psutil

from dlprof_jupyter.machine.affinity import allowed_cpus
from dlprof_jupyter.machine.cgroups import cgroup_folders
from dlprof_jupyter.machine.cgroups import read_text as read_text


@dataclass(frozen=True)
class Cores:
    logical: int
    physical: int
    usable: int
    limit: str
    """What holds `usable` down, as a noun phrase."""


def count_cores(root: Path = Path("/")) -> Cores:
    logical = os.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    limits = [(physical, f"the machine's {_cores(physical, 'physical ')}")]
    if hasattr(os, "sched_getaffinity"):
        allowed = _physical_cores_among(allowed_cpus(), root)
        limits.append((allowed, f"the CPU affinity mask of {_cores(allowed, 'physical ')}"))
    if (quota := cgroup_quota(root)) is not None:
        # A fraction of a core cannot keep another thread running without throttling.
        limits.append((max(1, math.floor(quota)), f"the cgroup CPU quota of {_cores(quota)}"))
    usable, limit = min(limits, key=lambda pair: pair[0])
    return Cores(logical, physical, usable, limit)


def processor_name() -> str | None:
    for line in read_text(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine() or None


def _cores(count: float, adjective: str = "") -> str:
    return f"{count:g} {adjective}core{'' if count == 1 else 's'}"


def _physical_cores_among(cpus: set[int], root: Path) -> int:
    folder = root / "sys/devices/system/cpu"
    return len(
        {read_text(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    )


def cgroup_quota(root: Path) -> float | None:
    """The tightest quota, in cores, on this process's cgroup or any above it (v1 and v2)."""
    quotas = map(_quota_in, cgroup_folders("cpu", root))
    return min((quota for quota in quotas if quota), default=None)


def _quota_in(folder: Path) -> float | None:
    fields = read_text(folder / "cpu.max").split() or [
        read_text(folder / "cpu.cfs_quota_us"),
        read_text(folder / "cpu.cfs_period_us"),
    ]
    if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
        return int(fields[0]) / int(fields[1])
    return None
