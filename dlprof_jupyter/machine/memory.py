"""How much memory this process may still take."""

from pathlib import Path

import psutil

from dlprof_jupyter.machine.cores import read_text


def free_bytes(root: Path = Path("/")) -> int:
    """What the machine has free, within the limit of this process's container."""
    free = int(psutil.virtual_memory().available)
    for limit, used in (
        ("memory.max", "memory.current"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
    ):
        most, now = (read_text(root / "sys/fs/cgroup" / name) for name in (limit, used))
        if most.isdigit() and now.isdigit():
            lines = read_text((root / "sys/fs/cgroup" / used).with_name("memory.stat")).splitlines()
            cache = (int(line.split()[1]) for line in lines if line.startswith("inactive_file "))
            free = min(free, int(most) - int(now) + sum(cache))
    return free
