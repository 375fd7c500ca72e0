"""The cores that this process may use: their hardware threads, sockets, memory nodes and types."""

import math
import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import psutil

from dlprof_jupyter.machine.affinity import allowed_cpus
from dlprof_jupyter.machine.cgroups import read_text
from dlprof_jupyter.machine.cores import cgroup_quota

# Cores of one design differ by a few percent in their rated capacity.
_SLOW_CAPACITY = 0.8


@dataclass(frozen=True)
class Core:
    cpus: tuple[int, ...]
    """Its hardware threads, as the operating system numbers them."""
    socket: int = 0
    node: int = 0
    efficiency: bool = False
    """Whether it is one of the slower cores of a processor with mixed types."""


@dataclass(frozen=True)
class Topology:
    cores: tuple[Core, ...]
    quota: float | None = None
    """The cgroup's limit on processor time, in cores."""

    @classmethod
    def uniform(
        cls, cores: int, sockets: int = 1, siblings: int = 1, quota: float | None = None
    ) -> "Topology":
        """`cores` on each socket, with `siblings` hardware threads each, numbered as on Linux."""
        total = cores * sockets
        return cls(
            tuple(
                Core(tuple(range(n, total * siblings, total)), n // cores, n // cores)
                for n in range(total)
            ),
            quota,
        )

    @property
    def usable(self) -> int:
        """How many cores can be kept busy."""
        return self._within_quota(len(self.cores))

    @property
    def hardware_threads(self) -> int:
        """How many hardware threads can be kept busy."""
        return self._within_quota(sum(len(core.cpus) for core in self.cores))

    @property
    def fast_cores(self) -> int:
        return self._within_quota(sum(not core.efficiency for core in self.cores))

    @property
    def sockets(self) -> int:
        return len({core.socket for core in self.cores})

    @property
    def cores_per_socket(self) -> int:
        sockets = [core.socket for core in self.cores]
        return self._within_quota(max(map(sockets.count, set(sockets))))

    def in_order(self) -> list[Core]:
        """Fast cores first, and neighbours together, so that a slice seldom spans sockets."""
        return sorted(self.cores, key=lambda c: (c.efficiency, c.socket, c.node, c.cpus))

    def _within_quota(self, count: int) -> int:
        return max(1, min(count, math.floor(self.quota)) if self.quota else count)


def read_topology(root: Path = Path("/")) -> Topology:
    if not hasattr(os, "sched_getaffinity"):
        physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
        found = Topology.uniform(physical, siblings=max(1, (os.cpu_count() or 1) // physical))
        fast = (sys.platform == "darwin" and _apples_fast_cores()) or physical
        marked = (replace(core, efficiency=n >= fast) for n, core in enumerate(found.cores))
        return Topology(tuple(marked))
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in sorted(allowed_cpus())}
    siblings: dict[object, list[int]] = defaultdict(list)
    for cpu, folder in folders.items():
        siblings[read_text(folder / "topology/thread_siblings_list") or cpu].append(cpu)
    capacity = {cpu: _number(folder / "cpu_capacity") for cpu, folder in folders.items()}
    slow = _listed(read_text(root / "sys/devices/cpu_atom/cpus")) or {
        cpu for cpu in folders if 0 < capacity[cpu] < _SLOW_CAPACITY * max(capacity.values())
    }
    cores = []
    for cpus in siblings.values():
        folder = folders[cpus[0]]
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        socket = _number(folder / "topology/physical_package_id")
        cores.append(Core(tuple(cpus), socket, node, cpus[0] in slow and not slow >= set(folders)))
    return Topology(tuple(cores), cgroup_quota(root))


@cache
def _apples_fast_cores() -> int:
    """Level 0 is the fastest kind. 0 on a Mac that has no levels."""
    command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return int(answer) if answer.isdigit() else 0


def _number(path: Path) -> int:
    text = read_text(path)
    return int(text) if text.isdigit() else 0


def _listed(text: str) -> set[int]:
    """Reads a list such as `0-3,8`."""
    spans = [part.split("-") for part in text.split(",") if part]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
