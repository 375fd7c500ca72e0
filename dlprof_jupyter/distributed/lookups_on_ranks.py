"""Times real embedding lookups: single tables to fit their cost, and placements on real ranks."""

import time
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np
import torch
from torch import distributed
from torch.nn import functional

from dlprof_jupyter.distributed.on_ranks import block_of
from dlprof_jupyter.distributed.placements import Placement
from dlprof_jupyter.distributed.table_costs import (
    ITEM_BYTES,
    EmbeddingTable,
    LookupModel,
    fit_lookups,
    skewed_table,
)

_TRIAL_TABLES, _TRIAL_ROUNDS = 40, 5
_MOST_TRIAL_BYTES, _MOST_TRIAL_VALUES = 64 << 20, 8_000_000


class Lookup:
    """A summing EmbeddingBag with sparse gradients, under plain SGD."""

    def __init__(self, table: EmbeddingTable, storage: torch.Tensor | None = None) -> None:
        size = table.rows * table.width
        weight = torch.zeros(size) if storage is None else storage[:size]
        self._weight = weight.view(table.rows, table.width).detach().requires_grad_()
        self._indices, self._offsets = torch.tensor(table.indices), torch.tensor(table.offsets)

    def forward(self) -> torch.Tensor:
        weight = self._weight
        return functional.embedding_bag(
            self._indices, weight, self._offsets, mode="sum", sparse=True
        )

    def backward(self, output: torch.Tensor, gradient: torch.Tensor) -> None:
        [rows] = torch.autograd.grad(output, self._weight, gradient)
        self._weight.detach().add_(rows, alpha=-0.01)


def calibrate(batch: int, widths: Sequence[int], most_pooling: float) -> LookupModel:
    """Fits the cost of lookups on one thread, to made-up tables that span those to be placed."""
    torch.set_num_threads(1)
    random, tables = np.random.default_rng(0), []
    for _ in range(_TRIAL_TABLES):
        width = int(random.choice(widths))
        rows = max(2, int(_MOST_TRIAL_BYTES / ITEM_BYTES / width * 10 ** random.uniform(-3, 0)))
        most = max(2, min(most_pooling, _MOST_TRIAL_VALUES / batch / width))
        pooling = round(most ** random.random() ** 0.5)
        tables.append(skewed_table(random, rows, width, batch, pooling, random.uniform(1, 6)))
    storage = torch.zeros(max(table.rows * table.width for table in tables))
    lookups = [Lookup(table, storage) for table in tables]
    rounds = [[_timed(lookup) for lookup in lookups] for _ in range(_TRIAL_ROUNDS + 1)]
    return fit_lookups(tables, np.median(rounds[1:], axis=0))


def time_placements(
    tables: Sequence[EmbeddingTable],
    placements: Sequence[Placement],
    rounds: int,
    all_at_once: bool,
) -> list[float]:
    """On every rank. With `all_at_once` a rank holds every table, and placements take turns."""
    rank = distributed.get_rank()

    def lookups_for(wanted: Sequence[Placement]) -> dict[int, Lookup]:
        own = {index for one in wanted for index, place in enumerate(one) if place == rank}
        return {index: Lookup(tables[index]) for index in own}

    times: dict[Placement, list[float]] = {placement: [] for placement in placements}
    for group in [list(times)] if all_at_once else [[one] for one in times]:
        lookups = lookups_for(group)
        steps = {placement: _step_of(tables, placement, lookups) for placement in group}
        for _ in range(rounds + 1):
            for placement in group:
                times[placement].append(block_of(steps[placement], 1))
        del lookups, steps
    return [median(times[placement][1:]) for placement in placements]


def _step_of(
    tables: Sequence[EmbeddingTable], placement: Placement, lookups: dict[int, Lookup]
) -> Callable[[], None]:
    """A rank looks up the whole batch in its tables, and sends each rank that rank's samples."""
    rank, ranks, batch = distributed.get_rank(), distributed.get_world_size(), tables[0].batch
    own = [index for index, place in enumerate(placement) if place == rank]
    widths = np.bincount(placement, [table.width for table in tables], ranks).astype(int)
    samples = [len(part) for part in np.array_split(range(batch), ranks)]
    sent = [int(count * widths[rank]) for count in samples]
    received = [int(samples[rank] * width) for width in widths]
    pooled, gradients = torch.zeros(sum(received)), torch.zeros(batch, int(widths[rank]))

    def step() -> None:
        outputs = [lookups[index].forward() for index in own]
        joined = torch.cat([one.detach() for one in outputs], 1) if own else gradients.clone()
        distributed.all_to_all_single(pooled, joined.view(-1), received, sent)
        distributed.all_to_all_single(gradients.view(-1), pooled, sent, received)
        parts = gradients.split([tables[index].width for index in own], 1) if own else ()
        for index, output, part in zip(own, outputs, parts, strict=True):
            lookups[index].backward(output, part.contiguous())

    return step


def _timed(lookup: Lookup) -> tuple[float, float]:
    started = time.perf_counter()
    output = lookup.forward()
    between = time.perf_counter()
    lookup.backward(output, output.detach().clone())
    return 1e3 * (between - started), 1e3 * (time.perf_counter() - between)
