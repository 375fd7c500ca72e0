"""How much memory this process has taken, and how much it may still take."""

import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from dlprof_jupyter.machine.cgroups import cgroup_folders, read_text


def free_bytes(root: Path = Path("/")) -> int:
    """What the machine has free, within the limit of every cgroup around this process."""
    rooms = [room for folder in cgroup_folders("memory", root) for room in _rooms_in(folder)]
    return max(0, min([int(psutil.virtual_memory().available), *rooms]))


def _rooms_in(group: Path) -> Iterator[int]:
    lines = read_text(group / "memory.stat").splitlines()
    stat = {name: value for name, _, value in (line.partition(" ") for line in lines)}
    used = read_text(group / "memory.current") or read_text(group / "memory.usage_in_bytes")
    # Cache that is given up first. In v1, only the total includes the groups below.
    cache = int(stat.get("total_inactive_file") or stat.get("inactive_file") or 0)
    held = max(0, int(used) - cache) if used.isdigit() else 0
    # Past memory.high nothing is killed, but everything in the group slows to a crawl.
    files = ("memory.max", "memory.high", "memory.limit_in_bytes")
    # In v1, this one also tells of groups above that a container cannot see.
    inherited = stat.get("hierarchical_memory_limit", "")
    for limit in (*(read_text(group / name) for name in files), inherited):
        if limit.isdigit():
            yield int(limit) - held


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("_before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_between", ctypes.c_size_t * 2),
        ("in_heap", ctypes.c_size_t),
        ("_after", ctypes.c_size_t * 2),
    )


@functools.cache
def _mallinfo() -> Any:
    try:
        function = ctypes.CDLL(None).mallinfo2
    except (OSError, TypeError, AttributeError):
        return _MallocInfo
    function.restype = _MallocInfo
    return function


def used_bytes() -> tuple[int, int]:
    """Resident, and handed out by glibc's malloc (else 0). Only the second sees reused memory."""
    info = _mallinfo()()
    return psutil.Process().memory_info().rss, info.mapped + info.in_heap
