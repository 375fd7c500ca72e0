"""Ranks times threads: which layouts fit a machine, their cores, and the line that starts one."""

import shlex
from collections import defaultdict
from typing import NamedTuple

from dlprof_jupyter.machine.topology import Topology


class Layout(NamedTuple):
    ranks: int
    threads: int


def cpus_of(layout: Layout, topology: Topology) -> list[list[int]] | None:
    """A core for each thread, with no rank across sockets; None if the layout does not fit."""
    sockets = defaultdict(list)
    for core in topology.in_order():
        sockets[core.socket].append(core.cpus[0])
    size = layout.threads
    slots = [
        (start, cpus[start : start + size])
        for cpus in sockets.values()
        for start in range(0, len(cpus) - size + 1, size)
    ]
    if layout.ranks > len(slots) or layout.ranks * size > topology.usable:
        return None
    # Taking the sockets in turn shares out their memory bandwidth.
    return sorted(cpus for _, cpus in sorted(slots)[: layout.ranks])


def layouts_for(topology: Topology) -> list[Layout]:
    """Threads halve from a whole socket, and ranks double up to as many as fit."""
    threads = {max(1, topology.cores_per_socket >> halvings) for halvings in range(12)}
    layouts = []
    for count in sorted(threads):
        fitting = [n for n in range(1, topology.usable + 1) if cpus_of(Layout(n, count), topology)]
        layouts += [Layout(n, count) for n in fitting if n.bit_count() == 1 or n == fitting[-1]]
    return layouts


def torchrun_line(cpus: list[list[int]], script: list[str], pinned: bool) -> str:
    threads = len(cpus[0])
    start = f"OMP_NUM_THREADS={threads} torchrun --standalone --nproc-per-node={len(cpus)}"
    if not pinned:
        return f"{start} {shlex.join(script)}"
    # torchrun cannot pin by itself. `chrt` sets the policy under which the ranks were measured.
    cases = " ".join(f"{rank}) c={','.join(map(str, own))};;" for rank, own in enumerate(cpus))
    pin = f'case $LOCAL_RANK in {cases} esac; chrt -b -p 0 $$; exec taskset -c $c python "$@"'
    return f"{start} --no-python {shlex.join(['sh', '-c', pin, 'sh', *script])}"
