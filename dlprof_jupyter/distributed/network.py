"""Times gloo's collectives over message sizes, and how much ranks slow each other down."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import torch
from torch import distributed

from dlprof_jupyter.base.checks import whole
from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.base.progress import announce, checked_budget
from dlprof_jupyter.distributed.job import run_on_ranks
from dlprof_jupyter.distributed.layouts import Layout, cpus_of
from dlprof_jupyter.distributed.on_ranks import block_of
from dlprof_jupyter.machine.topology import read_topology
from dlprof_jupyter.simulation.collectives import Network, fit_curves
from dlprof_jupyter.simulation.tasks import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    SPARSE_ALL_REDUCE,
)

Call = Callable[[], object]

KINDS = (ALL_REDUCE, ALL_GATHER, ALL_TO_ALL)
SIZES = (16, 128, *(1 << power for power in range(10, 26)))
_SPARSE_SIZES = (1 << 14, 1 << 17, 1 << 20, 1 << 22)
_SPARSE_WIDTH, _ROWS_PER_LOOKUP = 64, 10
_BLOCK_MS, _FEWEST_ROUNDS = 8, 3
_STREAM_ITEMS, _MATRIX = 1 << 24, 512
START_SECONDS = 120


def cpus_for(ranks: int) -> list[list[int]]:
    """One core for each rank."""
    topology = read_topology()
    cpus = cpus_of(Layout(whole("ranks", ranks), 1), topology)
    if cpus is None or ranks < 2:
        raise ArgumentError(
            f"Measuring needs at least two ranks and a core for each, but ranks is {ranks} and "
            f"{topology.usable} cores are usable."
        )
    return cpus


def measure_network(ranks: int, budget: float) -> Network:
    cpus, seconds = cpus_for(ranks), checked_budget(budget)
    announce(f"Timing collectives on {ranks} ranks under torchrun.")
    return run_on_ranks(network_here, (seconds,), cpus, seconds + START_SECONDS)[0]


def network_here(
    seconds: float, sizes: Sequence[int] = SIZES, sparse_sizes: Sequence[int] = _SPARSE_SIZES
) -> Network:
    """On every rank. Each round visits every case, so a slow spell touches them all alike."""
    ranks = distributed.get_world_size()
    source, target = torch.zeros(max(sizes) // 4), torch.zeros(ranks * max(sizes) // 4)
    calls: dict[tuple[str, float], Call] = {}
    for kind in KINDS:
        for size in sizes:
            items = size // 4 // ranks * ranks
            if items:
                calls[kind, 4 * items] = _dense(kind, source[:items], target)
    calls |= {(SPARSE_ALL_REDUCE, size): _sparse(size) for size in sparse_sizes}
    repeats = {
        case: max(1, round(_BLOCK_MS / min(block_of(call, 1), block_of(call, 1))))
        for case, call in calls.items()
    }
    stream, matrix = torch.ones(2, _STREAM_ITEMS), torch.ones(_MATRIX, _MATRIX)
    copy = partial(torch.mul, stream[0], 1.0, out=stream[1])
    product = partial(torch.mm, matrix, matrix)
    times, figures = defaultdict(list), defaultdict(list)
    started, rounds = time.monotonic(), 0
    while rounds < _FEWEST_ROUNDS or _on_first_rank(time.monotonic() - started) < seconds:
        rounds += 1
        for case, call in calls.items():
            times[case].append(block_of(call, repeats[case]))
        figures["share"].append(_host_share(calls[max(c for c in calls if c[0] == ALL_REDUCE)]))
        for name, work, count in (("memory", copy, 2), ("compute", product, 6)):
            alone = block_of(work if distributed.get_rank() == 0 else lambda: None, count)
            figures[name].append((together := block_of(work, count)) / alone)
            figures[f"{name} ms"].append(together)
    samples = [(kind, size, median(ms)) for (kind, size), ms in times.items()]
    return Network(
        ranks,
        fit_curves(samples),
        _host_share=min(1.0, median(figures["share"])),
        _copy_bytes_per_ms=4 * _STREAM_ITEMS / median(figures["memory ms"]),
        _compute_slowdown=max(1.0, median(figures["compute"])),
        _memory_slowdown=max(1.0, median(figures["memory"])),
        _samples=samples,
    )


def _dense(kind: str, message: torch.Tensor, target: torch.Tensor) -> Call:
    if kind == ALL_REDUCE:
        return partial(distributed.all_reduce, message)
    if kind == ALL_TO_ALL:
        return partial(distributed.all_to_all_single, target[: len(message)], message)
    parts = list(target[: distributed.get_world_size() * len(message)].split(len(message)))
    return partial(distributed.all_gather, parts, message)


def _sparse(size: int) -> Call:
    """A gradient of an embedding table, as autograd leaves it: unsorted, with repeated rows."""
    lookups = size // 4 // _SPARSE_WIDTH
    shape = (lookups * _ROWS_PER_LOOKUP, _SPARSE_WIDTH)
    random = torch.Generator().manual_seed(distributed.get_rank())
    indices = torch.randint(shape[0], (1, lookups), generator=random)
    values = torch.ones(lookups, _SPARSE_WIDTH)
    return lambda: distributed.all_reduce(
        torch.sparse_coo_tensor(indices, values.clone(), shape, check_invariants=False)
    )


def _host_share(call: Call) -> float:
    """gloo's threads run on the rank's own cores."""
    distributed.barrier()
    wall, processor = time.perf_counter(), time.process_time()
    call()
    return (time.process_time() - processor) / (time.perf_counter() - wall)


def _on_first_rank(value: float) -> float:
    shared = torch.tensor(value)
    distributed.broadcast(shared, 0)
    return shared.item()
