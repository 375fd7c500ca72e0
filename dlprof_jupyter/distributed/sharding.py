"""`dl.plan_sharding`: which rank should hold each embedding table."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dlprof_jupyter.base.checks import positive, whole
from dlprof_jupyter.base.errors import ArgumentError, DlprofError
from dlprof_jupyter.base.progress import announce
from dlprof_jupyter.distributed.job import run_on_ranks
from dlprof_jupyter.distributed.lookups_on_ranks import calibrate, time_placements
from dlprof_jupyter.distributed.network import cpus_for
from dlprof_jupyter.distributed.placements import Placer
from dlprof_jupyter.distributed.sharding_plan import ShardingPlanData, best_plan
from dlprof_jupyter.distributed.table_costs import EmbeddingTable
from dlprof_jupyter.machine.memory import free_bytes
from dlprof_jupyter.simulation.collectives import Network, network_of
from dlprof_jupyter.trials.worker import Worker

_CALIBRATION_SECONDS = 300


def plan_sharding(
    tables: Iterable[Any],
    indices: Iterable[Any],
    ranks: int = 2,
    *,
    memory: float | Sequence[float] | None = None,
    network: Network | float | None = None,
) -> ShardingPlanData:
    """Place whole tables on ranks, by the projected time of a step.

    A table is an Embedding, an EmbeddingBag or (rows, width). Its indices are one global batch:
    an array of batch × lookups, or the (indices, offsets) of an EmbeddingBag. `memory` is the
    bytes that a rank may hold, and `network` a measured network or a bandwidth in GB/s.
    """
    ranks = whole("ranks", ranks)
    described, limits = tables_from(tables, indices), _limits(memory, ranks)
    if network is not None and not isinstance(network, Network):
        network = network_of(positive("network, in GB/s,", network))
    if (size := sum(table.bytes for table in described)) > sum(limits):
        raise ArgumentError(
            f"The tables take {size:,} bytes, and memory allows {sum(limits):,.0f}."
        )
    announce("Timing lookups in made-up tables, in a worker process.")
    widths = sorted({table.width for table in described})
    span = described[0].batch, widths, max(table.pooling for table in described)
    with Worker() as worker:
        model = worker.call(calibrate, *span, timeout=_CALIBRATION_SECONDS)
    notes = [] if network or ranks == 1 else ["The exchange is left out; pass network= to add it."]
    placer = Placer(described, model.times(described), limits, network)
    return best_plan(placer, described, ranks, notes)


def measured_table(plan: ShardingPlanData, rounds: int, timeout: float) -> pd.DataFrame:
    rounds, timeout = whole("rounds", rounds), positive("timeout", timeout)
    cpus, size = cpus_for(plan.ranks), sum(table.bytes for table in plan.embeddings)
    room = 0.7 * free_bytes()
    if size > room:
        raise DlprofError(f"The tables take {size / 1e9:.1f} GB, more than this machine has free.")
    announce(f"Timing the placements on {plan.ranks} ranks under torchrun.")
    fitting = plan.table["placement"][plan.table["fits"]]
    arguments = plan.embeddings, list(fitting), rounds, size * plan.ranks < room
    times = run_on_ranks(time_placements, arguments, cpus, timeout)[0]
    return plan.table.assign(measured_ms=pd.Series(times, fitting.index))


def tables_from(tables: Any, indices: Any) -> list[EmbeddingTable]:
    try:
        shapes, lookups = list(tables), list(indices)
    except TypeError:
        raise ArgumentError(
            "tables and indices must be lists, with an entry for each table."
        ) from None
    if not shapes or len(shapes) != len(lookups):
        raise ArgumentError(f"There are {len(shapes)} tables and indices for {len(lookups)}.")
    described = [_table(n, *pair) for n, pair in enumerate(zip(shapes, lookups, strict=True))]
    if len(batches := {table.batch for table in described}) > 1:
        raise ArgumentError(
            f"The indices must be of one batch, but have {sorted(batches)} samples."
        )
    return described


def _table(number: int, table: Any, lookups: Any) -> EmbeddingTable:
    try:
        rows, width = table.weight.shape if hasattr(table, "weight") else table
    except (TypeError, ValueError):
        raise ArgumentError(f"Table {number} is neither an embedding nor (rows, width).") from None
    rows, width = whole(f"Table {number}'s rows", rows), whole(f"Table {number}'s width", width)
    try:
        if isinstance(lookups, tuple):
            flat, offsets = (np.asarray(part) for part in lookups)
            offsets = offsets[:-1] if getattr(table, "include_last_offset", False) else offsets
        else:
            grid = np.asarray(lookups)
            flat, offsets = grid.ravel(), np.arange(len(grid)) * math.prod(grid.shape[1:])
        is_whole = all(one.ndim == 1 and one.dtype.kind in "iu" for one in (flat, offsets))
        is_valid = is_whole and offsets[0] == 0 and (np.diff([*offsets, len(flat)]) >= 0).all()
    except (TypeError, ValueError, IndexError, RuntimeError):
        is_valid = False
    if not is_valid:
        raise ArgumentError(
            f"Table {number}'s indices must be whole numbers: an array of batch × lookups, or "
            "(indices, offsets) with offsets that rise from 0."
        )
    if len(flat) and not 0 <= flat.min() <= flat.max() < rows:
        raise ArgumentError(
            f"Table {number} has {rows:,} rows, but indices from {flat.min()} to {flat.max()}."
        )
    return EmbeddingTable(rows, width, flat.astype(np.int64), offsets.astype(np.int64))


def _limits(memory: Any, ranks: int) -> list[float]:
    if memory is None:
        return [math.inf] * ranks
    limits = list(memory) if isinstance(memory, list | tuple) else [memory] * ranks
    if len(limits) != ranks:
        raise ArgumentError(f"memory has {len(limits)} limits for {ranks} ranks.")
    return [positive("memory, in bytes,", limit) for limit in limits]
