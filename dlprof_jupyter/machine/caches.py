"""The data caches of the CPUs that this process may use."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from dlprof_jupyter.machine.affinity import allowed_cpus
from dlprof_jupyter.machine.cgroups import read_text

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class Cache(NamedTuple):
    name: str
    copies: tuple[int, ...]
    """The bytes of each, largest first. A core, a cluster, a chiplet or a socket has its own."""
    private: bool
    """Whether any belongs to a single core."""

    @property
    def bytes(self) -> int:
        return self.copies[0]

    def capacity(self, threads: int) -> int:
        """The most that so many threads can fill, wherever the system puts them."""
        return sum(self.copies[:threads])


def read_caches(root: Path = Path("/")) -> list[Cache]:
    cpus = allowed_cpus()
    levels: dict[str, dict[str, int]] = defaultdict(dict)
    private = set()
    for number in cpus:
        cpu = root / f"sys/devices/system/cpu/cpu{number}"
        siblings = read_text(cpu / "topology/thread_siblings_list")
        for folder in cpu.glob("cache/index*"):
            size = read_text(folder / "size")
            if read_text(folder / "type") == "Instruction" or not size[:-1].strip("0").isdigit():
                continue
            name, sharers = f"L{read_text(folder / 'level')}", read_text(folder / "shared_cpu_list")
            levels[name][sharers or str(number)] = int(size[:-1]) * _UNITS.get(size[-1], 1)
            if sharers == siblings:
                private.add(name)
    found = [
        Cache(name, tuple(sorted(copies.values(), reverse=True)), name in private)
        for name, copies in sorted(levels.items())
    ]
    # Where the system does not say, these are generous sizes of the usual ones.
    return found or [
        Cache("L1", (32 << 10,) * len(cpus), True),
        Cache("L2", (1 << 20,) * len(cpus), True),
        Cache("L3", (32 << 20,) * max(1, len(cpus) // 8), False),
    ]
