"""Ways to place whole tables on ranks: the published heuristics, and a local search."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from dlprof_jupyter.distributed.table_costs import ITEM_BYTES, EmbeddingTable
from dlprof_jupyter.simulation.collectives import Network
from dlprof_jupyter.simulation.tasks import ALL_TO_ALL

Placement = tuple[int, ...]
"""The rank of each table."""

_GREEDY_COSTS: dict[str, Callable[[EmbeddingTable], float]] = {
    "size_greedy": lambda table: table.rows * table.width,
    "lookup_greedy": lambda table: table.pooling * table.width,
    "size_lookup_greedy": lambda table: table.pooling * table.width * math.log10(table.rows),
    "norm_lookup_greedy": lambda table: table.pooling / table.rows,
}
_MOST_TRIES = 60_000


class Placer:
    def __init__(
        self,
        tables: Sequence[EmbeddingTable],
        times: NDArray[np.float64],
        limits: Sequence[float],
        network: Network | None,
    ) -> None:
        """`times` has each table's forward and backward time, and `limits` each rank's bytes."""
        self._tables, self._times, self._limits, self._network = tables, times, limits, network
        self._ranks = len(limits)
        self._bytes = np.array([table.bytes for table in tables], float)
        self._outputs = np.array([table.batch * table.width * ITEM_BYTES for table in tables])
        self._exchanges: dict[float, float] = {}

    def candidates(self) -> dict[str, Placement]:
        count, ranks = len(self._tables), self._ranks
        found = {
            "naive": tuple(index % ranks for index in range(count)),
            "naive_chunk": tuple(index * ranks // count for index in range(count)),
            "random": tuple(np.random.default_rng(0).integers(ranks, size=count).tolist()),
        }
        for name, cost in _GREEDY_COSTS.items():
            found[name] = self._greedy([cost(table) for table in self._tables])
        starts = [*found.values(), self._greedy(self._times.sum(axis=1).tolist())]
        searched = [self._improved(start) for start in sorted(set(starts), key=self._score)[:3]]
        return {**found, "local_search": min(searched, key=self._score)}

    def step_ms(self, placement: Placement) -> float:
        """Ranks meet at each all-to-all, so the slowest sets the pace both before and after."""
        forward, backward = (self._by_rank(placement, ms).max() for ms in self._times.T)
        return float(forward + backward) + 2 * self._exchange_ms(placement)

    def bytes_by_rank(self, placement: Placement) -> NDArray[np.float64]:
        return self._by_rank(placement, self._bytes)

    def excess(self, placement: Placement) -> float:
        return float(np.maximum(self.bytes_by_rank(placement) - self._limits, 0).sum())

    def _exchange_ms(self, placement: Placement) -> float:
        if self._network is None or self._ranks == 1:
            return 0.0
        # The busiest direction of the busiest rank, as the even message that would send as much.
        own = self._by_rank(placement, self._outputs)
        size = float(max(own.max(), (own.sum() - own.min()) / (self._ranks - 1)))
        if size not in self._exchanges:
            self._exchanges[size] = self._network.ms(ALL_TO_ALL, size, self._ranks)
        return self._exchanges[size]

    def _by_rank(self, placement: Placement, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.bincount(placement, values, self._ranks).astype(float)

    def _greedy(self, costs: list[float]) -> Placement:
        """The dearest table first, to the least loaded rank that has room for it."""
        placement, loads, used = [0] * len(costs), [0.0] * self._ranks, [0.0] * self._ranks
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            size = self._bytes[index]
            rank = min(
                range(self._ranks),
                key=lambda n: (used[n] + size > self._limits[n], loads[n], used[n]),
            )
            placement[index] = rank
            loads[rank] += costs[index]
            used[rank] += size
        return tuple(placement)

    def _score(self, placement: Placement) -> tuple[float, float, float]:
        # The last part rewards evening out the ranks that are not yet the slowest.
        loads = self._by_rank(placement, self._times.sum(axis=1))
        return self.excess(placement), round(self.step_ms(placement), 9), float(loads @ loads)

    def _improved(self, placement: Placement) -> Placement:
        """Moves one table or swaps two for as long as that helps."""
        best, tries, improved = self._score(placement), 0, True
        while improved:
            improved = False
            for change in self._changes():
                neighbour = change(placement)
                if neighbour == placement:
                    continue
                if (tries := tries + 1) > _MOST_TRIES:
                    return placement
                if (score := self._score(neighbour)) < best:
                    placement, best, improved = neighbour, score, True
        return placement

    def _changes(self) -> Iterator[Callable[[Placement], Placement]]:
        for index in range(len(self._tables)):
            for rank in range(self._ranks):
                yield partial(_moved, index, rank)
        for first, second in combinations(range(len(self._tables)), 2):
            yield partial(_swapped, first, second)


def _moved(index: int, rank: int, placement: Placement) -> Placement:
    return (*placement[:index], rank, *placement[index + 1 :])


def _swapped(first: int, second: int, placement: Placement) -> Placement:
    return _moved(first, placement[second], _moved(second, placement[first], placement))
