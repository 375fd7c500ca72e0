"""An embedding table's demands, and what they cost."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from dlprof_jupyter.analysis.lookups import reuse_factors

ITEM_BYTES = 4
_CACHE_BYTES = 8 << 20
# A row that is read at most twice in a batch is fetched from memory for little use.
_RARE_BINS = 2


@dataclass(frozen=True, eq=False)
class EmbeddingTable:
    """With one global batch of its lookups."""

    rows: int
    width: int
    indices: NDArray[np.int64]
    offsets: NDArray[np.int64]

    @property
    def batch(self) -> int:
        return len(self.offsets)

    @property
    def bytes(self) -> int:
        return self.rows * self.width * ITEM_BYTES

    @property
    def pooling(self) -> float:
        return len(self.indices) / self.batch

    def demands(self) -> list[float]:
        """A call, its lookups, the values they read, its output, and values that miss caches."""
        lookups, distinct = len(self.indices), len(np.unique(self.indices))
        rare = sum(reuse_factors(self.indices)[:_RARE_BINS])
        uncached = distinct * self.width * self.bytes / (self.bytes + _CACHE_BYTES)
        read, written = lookups * self.width, self.batch * self.width
        return [1, lookups, read, written, uncached * rare, uncached * (1 - rare)]


@dataclass(frozen=True)
class LookupModel:
    """Milliseconds for each of a table's demands, forward and backward with the update."""

    forward: tuple[float, ...]
    backward: tuple[float, ...]

    def times(self, tables: Sequence[EmbeddingTable]) -> NDArray[np.float64]:
        demands = np.array([table.demands() for table in tables], float)
        return np.asarray(demands @ np.array([self.forward, self.backward]).T)


def fit_lookups(tables: Sequence[EmbeddingTable], times: NDArray[np.float64]) -> LookupModel:
    demands = np.array([table.demands() for table in tables], float)
    units = np.maximum(demands.max(axis=0), 1)

    def rates(ms: NDArray[np.float64]) -> tuple[float, ...]:
        weights = ms**-0.5
        return tuple((nnls(demands / units * weights[:, None], ms * weights)[0] / units).tolist())

    return LookupModel(*map(rates, times.T))


def skewed_table(
    random: np.random.Generator, rows: int, width: int, batch: int, pooling: int, skew: float
) -> EmbeddingTable:
    """Lookups that favour a few rows more as `skew` rises from 1, which is uniform."""
    popular = (rows * random.random(batch * pooling) ** skew).astype(np.int64)
    # A large prime scatters the popular rows over the table.
    return EmbeddingTable(rows, width, popular * 2_654_435_761 % rows, np.arange(batch) * pooling)
