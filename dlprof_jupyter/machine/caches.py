"""The sizes of the processor's data caches."""

from pathlib import Path
from typing import NamedTuple

from dlprof_jupyter.machine.cgroups import read_text

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class Cache(NamedTuple):
    name: str
    bytes: int
    private: bool
    """Whether each core has its own."""

    def capacity(self, threads: int) -> int:
        return self.bytes * (threads if self.private else 1)


# For systems that do not say. Bandwidth is measured either way; only its labels depend on this.
_USUAL = [Cache("L1", 32 << 10, True), Cache("L2", 1 << 20, True), Cache("L3", 32 << 20, False)]


def read_caches(root: Path = Path("/")) -> list[Cache]:
    cpu = root / "sys/devices/system/cpu/cpu0"
    siblings = read_text(cpu / "topology/thread_siblings_list")
    found = []
    for folder in sorted(cpu.glob("cache/index*")):
        size = read_text(folder / "size")
        if read_text(folder / "type") != "Instruction" and size[:-1].isdigit() and int(size[:-1]):
            private = read_text(folder / "shared_cpu_list") == siblings
            length = int(size[:-1]) * _UNITS.get(size[-1], 1)
            found.append(Cache(f"L{read_text(folder / 'level')}", length, private))
    return found or _USUAL
