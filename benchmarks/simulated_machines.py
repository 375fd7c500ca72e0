"""Machines that are not here, and made-up curves of step time against threads on them."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.machine.topology import Core, Topology
from dlprof_jupyter.threads.climbing import ThreadSearch, seeds
from dlprof_jupyter.trials.candidate import Threads

MACHINES = {
    "2 x 28 cores, hyperthreads": Topology.uniform(28, sockets=2, siblings=2),
    "68 cores": Topology.uniform(68),
    "quota of 4 in 96": Topology.uniform(96, quota=4),
    "8 fast + 16 slow cores": Topology(
        tuple(Core((2 * n, 2 * n + 1)) for n in range(8))
        + tuple(Core((n,), efficiency=True) for n in range(16, 32))
    ),
}
SWEEP_ROUNDS = 5
"""An exhaustive sweep times every thread count this often."""
NOISE, STALLS = 0.03, 0.03


def _power(machine: Topology, threads: int, sibling_gain: float) -> float:
    """Cores' worth of work. An operator is split evenly, so it waits for its slowest thread."""
    cores = len(machine.cores)
    power = min(threads, cores) * (0.55 if threads > machine.fast_cores > 4 else 1)
    if threads > cores:
        power = power * (1 + sibling_gain) * threads / (2 * cores)
    if machine.quota and threads > machine.quota:
        power = machine.quota / (1 + 0.05 * (threads - machine.quota))
    return power


def _curve(
    serial: float = 0.02,
    overhead: float = 0,
    saturates: float = math.inf,
    remote: float = 1,
    pieces: int = 0,
    sibling_gain: float = 0,
) -> Callable[[Topology, int, float], float]:
    def ms(machine: Topology, threads: int, scale: float) -> float:
        parallel = 1 / min(_power(machine, threads, sibling_gain), saturates * scale)
        if pieces:
            parallel *= math.ceil(pieces / threads) * threads / pieces
        crosses = threads > machine.cores_per_socket and machine.sockets > 1
        return 100 * (serial + parallel + overhead * scale * threads) * (remote if crosses else 1)

    return ms


SHAPES = {
    "scales well": _curve(overhead=2e-5),
    "dips early": _curve(overhead=0.01),
    "dips midway": _curve(overhead=0.0015),
    "best on one thread": _curve(overhead=1.5),
    "memory-bound": _curve(saturates=10, overhead=4e-4),
    "hurt by a second socket": _curve(remote=1.7, overhead=1e-4),
    "likes hyperthreads": _curve(sibling_gain=0.3),
    "uneven pieces": _curve(pieces=96, overhead=3e-4),
}


class TrialBudget(Deadline):
    """Counts timed blocks instead of seconds."""

    trials = 0

    @property
    def used(self) -> float:
        return self.trials


class Outcome(NamedTuple):
    regret: float
    """The true time of the setting left in force, over the optimum, less one."""
    share_of_sweep: float
    claimed: bool


def simulate(machine: Topology, true_ms: Callable[[int], float], seed: int) -> Outcome:
    chance = random.Random(seed)
    counts = range(1, sum(len(core.cpus) for core in machine.cores) + 1)
    sweep = SWEEP_ROUNDS * len(counts)
    # A final's last round may start just before the end.
    budget = TrialBudget(sweep // 5 - 1)

    def measure(setting: Threads) -> float:
        budget.trials += 1
        stall = chance.uniform(1.2, 2) if chance.random() < STALLS else 1
        return true_ms(setting.intra) * chance.lognormvariate(0, NOISE) * stall

    current = Threads(len(machine.cores))
    start = seeds(current, 1.0, machine, scheduled=False)
    challenger, speedup = ThreadSearch(measure, budget).run(start, machine.hardware_threads)
    claimed = bool(speedup and speedup.wins)
    regret = true_ms((challenger if claimed else current).intra) / min(map(true_ms, counts)) - 1
    return Outcome(regret, budget.trials / sweep, claimed)


def outcomes(machine: Topology, shape: str, runs: int) -> list[Outcome]:
    """Each run stretches the curve differently, so that the optimum moves."""
    scales = [random.Random(-seed).uniform(0.6, 1.6) for seed in range(1, runs + 1)]
    return [
        simulate(machine, lambda threads, scale=scale: SHAPES[shape](machine, threads, scale), seed)
        for seed, scale in enumerate(scales)
    ]


def claims_among_equals(candidates: int, seed: int) -> bool:
    """With much noise, and time for the longest final, which gives chance the most openings."""
    chance, budget = random.Random(seed), TrialBudget(200)

    def measure(_: Threads) -> float:
        budget.trials += 1
        return chance.lognormvariate(0, 0.1)

    start = [Threads(n + 1) for n in range(candidates)]
    return ThreadSearch(measure, budget).run(start, candidates)[1].wins
