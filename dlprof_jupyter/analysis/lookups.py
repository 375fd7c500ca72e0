"""How often embedding lookups return to the same rows."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

BINS = 17


def reuse_factors(indices: ArrayLike) -> list[float]:
    """The share of distinct indices that occur once, twice, 3 to 4 times, 5 to 8 and so on."""
    counts = np.unique(np.asarray(indices), return_counts=True)[1]
    if not counts.size:
        return [0.0] * BINS
    bins = np.minimum(np.ceil(np.log2(counts)).astype(int), BINS - 1)
    return [float(share) for share in np.bincount(bins, minlength=BINS) / counts.size]


def distinct_rows(rows: int, lookups: float) -> float:
    """How many rows that many uniform lookups are expected to touch."""
    if rows <= 1:
        return float(min(rows, lookups))
    return -rows * math.expm1(lookups * math.log1p(-1 / rows))


def indices_like(
    factors: list[float], distinct: int, lookups: int, rows: int, seed: int = 0
) -> NDArray[np.int64]:
    """Indices into a table of `rows` that touch `distinct` rows, with these reuse factors."""
    random = np.random.default_rng(seed)
    distinct = max(1, min(distinct, rows, lookups))
    in_bin = np.diff(np.round(np.cumsum([0, *factors]) * distinct)).astype(int)
    typical = [1, 2, *(0.75 * 2**power for power in range(2, BINS))]
    repeats = np.resize(np.repeat(typical, in_bin) - 1.0, distinct)
    # Every row is read once; the other lookups are shared out as the bins say.
    weights = repeats if repeats.sum() else np.ones(distinct)
    extra = np.diff(np.round(np.cumsum([0, *weights]) / weights.sum() * (lookups - distinct)))
    chosen = random.choice(rows, distinct, replace=False)
    return random.permutation(np.repeat(chosen, 1 + extra.astype(int))).astype(np.int64)[:lookups]
