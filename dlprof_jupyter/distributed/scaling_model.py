"""A step's time against ranks and threads, at a fixed batch for each rank."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from dlprof_jupyter.distributed.layouts import Layout

SMALL_TABLE = 4


@dataclass(frozen=True)
class ScalingModel:
    """Serial and parallel work, a ring's traffic, a cost for each rank, and cores that compete."""

    weights: tuple[float, ...]
    most_cores: int

    def step_ms(self, ranks: int, threads: int) -> float:
        return self.compute_ms(ranks, threads) + self.exchange_ms(ranks)

    def compute_ms(self, ranks: int, threads: int) -> float:
        return float(np.dot(self.weights[:3], _terms(ranks, threads, self.most_cores)[:3]))

    def exchange_ms(self, ranks: int) -> float:
        return float(np.dot(self.weights[3:], _terms(ranks, 1, self.most_cores)[3:]))


def fit_scaling(step_ms: Mapping[Layout, float]) -> ScalingModel:
    most_cores = max(ranks * threads for ranks, threads in step_ms)
    terms = np.array([_terms(*layout, most_cores) for layout in step_ms])
    rank_counts, thread_counts = (len(set(values)) for values in zip(*step_ms, strict=True))
    # A term that the layouts cannot tell from the others is left out.
    is_grid = len(step_ms) > SMALL_TABLE and thread_counts > 1
    terms *= [thread_counts > 1, True, is_grid, rank_counts > 1, rank_counts > 2]
    times = np.array(list(step_ms.values()))
    weights = nnls(terms / times[:, None], np.ones(len(times)))[0]
    return ScalingModel(tuple(weights.tolist()), most_cores)


def _terms(ranks: int, threads: int, most_cores: int) -> list[float]:
    # Ranks beyond one machine's cores run on another, and compete for nothing here.
    competing = min(ranks * threads, max(most_cores, threads)) - threads
    return [1, 1 / threads, competing / threads, (ranks - 1) / ranks, ranks - 1]
