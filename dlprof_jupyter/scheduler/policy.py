"""Which plans the scheduler tries, and every constant that it plans and judges with."""

from dataclasses import dataclass

from dlprof_jupyter.machine.topology import Topology

# Learning each operator's time.
SAMPLES_PER_COUNT = 4
CLIMB_GAIN = 0.03
"""The climb goes on while a doubling of threads saves this share of the graph's time."""
BACKWARD_PATIENCE = 10
"""Steps to wait for the backward graph's times, once the forward graph's are known."""

# Planning, in milliseconds.
SMALL_MS = 0.2
"""Work this short may run on a sibling hardware thread."""
SIBLING_SLOWDOWN = 1.6
SWITCH_MS = 0.005
"""Changing the thread count between two operators."""
MOST_PLANS, PROMISING = 5, 1.25
"""So many plans are tried, unless projected to take this many times the best one's time."""

# Racing the plans on real steps.
TURN_MS = 20.0
"""A plan keeps its turn for this long and three steps, or for MOST_BLOCK_STEPS."""
MOST_BLOCK_STEPS = 8
LONG_STEP_MS = 100.0
"""A step this long is timed at once: spinning threads and cold caches hardly affect it."""
FEWEST_ROUNDS, MOST_ROUNDS = 3, 7
HOPELESS = 1.1
"""A plan leaves the race when it took this many times the leader's time in every round."""
EARLY_RISK, LAST_RISK = 0.02, 0.3
"""Of taking a plan that is no faster. A wrong choice between near equals costs little."""
FIRST_REMATCH_SECONDS, REMATCH_SPACING = 2.0, 4
"""A race is so short that a busy neighbour can decide it. So the winner meets the unscheduled graph
again, ever more rarely."""

# Graphs with dynamic shapes learn each shape that keeps coming.
SIGHTINGS, MOST_SHAPES = 3, 16


@dataclass(frozen=True)
class Costs:
    """Of an executor, in milliseconds."""

    tiny: float
    """An operator this short goes with its neighbour."""
    handover: float
    """From one pool's finishing a result to another's starting on it."""
    stage: float
    """Starting the pools and joining them again."""
    most_pools: int


# With more pools, Python's would mostly wait for its lock.
IN_PYTHON = Costs(0.015, 0.04, 0.04, most_pools=8)
IN_NATIVE_CODE = Costs(0.003, 0.004, 0.008, most_pools=32)


@dataclass(frozen=True)
class Variant:
    pools: int
    threads: int
    """Of each pool."""
    widens: bool
    """Whether an operator with too little beside it takes all the cores."""
    sibling: bool = False
    """Whether one more pool, of a single sibling hardware thread, takes small operators."""

    def __str__(self) -> str:
        if self.pools == 1:
            name = "One at a time, " + ("best thread counts" if self.widens else "one thread")
        else:
            name = f"{self.pools} pools × {self.threads}"
            name += ", widening" if self.widens else " throughout"
        return name + (", with a sibling" if self.sibling else "")


def cores_for(intra: int, requested_pools: int | None, topology: Topology) -> int:
    """Each pool that was asked for may have `intra` threads, so far as there are cores."""
    pools = requested_pools or 1
    return max(min(intra * pools, topology.usable), pools)


def variants(
    cores: int, requested_pools: int | None, topology: Topology, most_pools: int
) -> list[Variant]:
    if requested_pools is None:
        counts = [n for n in (2, 3, 4, 6, 8, 16, 32) if n <= min(cores, most_pools)]
    else:
        counts = [requested_pools] if requested_pools > 1 else []
    found = [Variant(1, cores, True), Variant(1, 1, False)]
    for pools in counts:
        threads = max(1, cores // pools)
        found += [Variant(pools, threads, True), Variant(pools, threads, False)]
    if counts:
        found.append(Variant(counts[-1], 1, False))
    if requested_pools != 1 and topology.hardware_threads > topology.usable:
        found += [Variant(n, max(1, cores // n), True, True) for n in (1, *counts[:1])]
    return list(dict.fromkeys(found))


def thread_ladder(cores: int) -> list[int]:
    return sorted({cores, *(2**n for n in range(cores.bit_length()))})
