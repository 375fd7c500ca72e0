"""Time to train: more ranks make steps pass faster, but a larger batch needs more epochs."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dlprof_jupyter.base.checks import positive, whole
from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.distributed.layouts import Layout

_WORTHWHILE = 1.1
# Time is projected in proportion to the batch, which holds less well far from the measured one.
_FURTHEST_BATCH = 8
_COLUMNS = ["ranks", "local_batch", "global_batch", "samples_per_s", "epochs", "total_ms"]


@dataclass(frozen=True, repr=False, eq=False)
class TrainingTimeData:
    """Projected. `table` has the best local batch for each count of ranks."""

    table: pd.DataFrame
    largest: Layout
    """The most ranks that really ran, and the threads of each."""
    ranks: int | None = None
    """The fewest ranks that come within 10% of the shortest time: more stop helping."""
    local_batch: int | None = None
    total_ms: float = math.nan


def training_time(
    step_ms: Callable[[int, int], float],
    batch: int,
    largest: Layout,
    points: Any,
    samples: int | None,
    most_ranks: int,
) -> TrainingTimeData:
    """`step_ms` takes the ranks and the local batch. `largest` is the last layout that ran."""
    most_ranks = whole("most_ranks", most_ranks)
    counts = sorted({most_ranks, *(1 << n for n in range(most_ranks.bit_length()))})
    epochs = _checked(points)
    if not epochs:
        unknown = math.nan
        rows = [
            (n, batch, n * batch, 1e3 * n * batch / step_ms(n, batch), unknown, unknown)
            for n in counts
        ]
        return TrainingTimeData(pd.DataFrame(rows, columns=_COLUMNS), largest)
    samples = whole("samples, the size of the training set,", samples)
    known = sorted(epochs)
    rows = []
    for ranks in counts:
        locals_ = {size // ranks for size in known} | {batch << n >> 3 for n in range(7)}
        for local in sorted(locals_):
            size = ranks * local
            is_near = batch / _FURTHEST_BATCH <= local <= batch * _FURTHEST_BATCH
            # Outside the points, nothing is known about convergence.
            if is_near and known[0] <= size <= known[-1]:
                logs = np.log(known), np.log([epochs[one] for one in known])
                needed = epochs.get(size) or math.exp(np.interp(math.log(size), *logs))
                rate = size / step_ms(ranks, local)
                rows.append((ranks, local, size, 1e3 * rate, needed, needed * samples / rate))
    if not rows:
        raise ArgumentError(
            f"No global batch from {known[0]} to {known[-1]} can be made from up to {most_ranks} "
            f"ranks and a local batch near the measured {batch}. Raise most_ranks, or measure "
            "another batch."
        )
    table = pd.DataFrame(rows, columns=_COLUMNS).sort_values(["ranks", "total_ms"])
    table = table.drop_duplicates("ranks").reset_index(drop=True)
    best = table[table["total_ms"] <= _WORTHWHILE * table["total_ms"].min()].iloc[0]
    chosen = int(best["ranks"]), int(best["local_batch"]), float(best["total_ms"])
    return TrainingTimeData(table, largest, *chosen)


def _checked(points: Mapping[int, float] | Iterable[tuple[int, float]] | None) -> dict[int, float]:
    try:
        pairs = {} if points is None else dict(points)
    except (TypeError, ValueError):
        raise ArgumentError("points must map global batches to epochs, as in {256: 90}.") from None
    return {whole("A global batch", size): positive("Epochs", n) for size, n in pairs.items()}
