"""Changes to a program: batch size, ranks, bandwidth, and operators made faster or fused."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dlprof_jupyter.analysis.events import NODE_PREFIX
from dlprof_jupyter.analysis.lookups import distinct_rows
from dlprof_jupyter.simulation.collectives import Network
from dlprof_jupyter.simulation.kernel_models import (
    CONVOLUTION,
    GEMM,
    KernelModels,
    family_of,
    tensors_of,
)
from dlprof_jupyter.simulation.tasks import (
    ACCUMULATE,
    ALL_REDUCE,
    ALL_TO_ALL,
    COMPUTING,
    GLOO_LANE,
    ON_HOST,
    ORIGIN,
    SPARSE_ALL_REDUCE,
    Program,
    Task,
)

_REDUCER = "reducer::"
_SPARSE_BACKWARD = "aten::embedding_sparse_backward"
# DistributedDataParallel's defaults.
_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 1 << 20, 25 << 20
_GRADIENT_ITEM_BYTES = 4
# The keys of added tasks. Each stands for the latest task that has it.
_EXCHANGE, _COPY = -2, -3


def with_host_scaled(program: Program, factor: float) -> Program:
    return [replace(one, ms=one.ms * factor) if one.kind in ON_HOST else one for one in program]


def with_bandwidth(program: Program, network: Network | None, scale: float) -> Program:
    latencies = {kind: one.latency_ms for kind, one in network._curves.items()} if network else {}

    def changed(task: Task) -> Task:
        latency = min(task.ms, latencies.get(task.name, 0))
        return replace(task, ms=latency + (task.ms - latency) / scale)

    return [changed(task) if task.kind == "collective" else task for task in program]


def with_batch(
    program: Program, scale: float, models: KernelModels, network: Network | None
) -> Program:
    """The update and the exchange of dense gradients depend on the weights only; the rest grows."""
    sparse = {table for table, _ in _sparse_gradients(program).values()}

    def scaled(task: Task) -> Task:
        if task.kind == "collective" and task.name in (ALL_TO_ALL, SPARSE_ALL_REDUCE):
            size, factor = task.message_bytes, scale
            if network is not None and network._curves and size > 0:
                factor = network.ms(task.name, size * scale) / network.ms(task.name, size)
            return replace(task, ms=task.ms * factor, message_bytes=size * scale)
        if task.phase == "optimizer":
            return replace(task, ms=task.ms * scale) if _first_shape(task) in sparse else task
        if any(word in name for word in (ACCUMULATE, _REDUCER, "_foreach_") for name in task.path):
            return task
        # On a CPU, an autograd node's own time is bookkeeping.
        if task.kind == "work" and task.name.startswith(NODE_PREFIX):
            return task
        if task.kind in COMPUTING:
            return replace(task, ms=task.ms * models.growth(task.operator, scale))
        grows = task.kind == "copy" or task.phase == "data"
        return replace(task, ms=task.ms * scale) if grows else task

    return [scaled(task) for task in program]


def with_faster(program: Program, factors: Mapping[str, float]) -> Program:
    def quicker(task: Task) -> Task:
        if task.kind not in (*COMPUTING, "copy", "collective"):
            return task
        found = (factors[name] for name in {task.name, *task.path} & factors.keys())
        return replace(task, ms=task.ms / math.prod(found))

    return [quicker(task) for task in program]


def with_fused(program: Program, names: Sequence[str]) -> Program:
    """Outermost operators that follow each other become the longest of them: the best case."""
    threads: dict[str, dict[int, str]] = defaultdict(dict)
    work: dict[int, float] = defaultdict(float)
    for task in program:
        if task.kind in ON_HOST and task.path:
            threads[task.lane][task.top] = task.path[0]
        if task.kind in COMPUTING:
            work[task.top] += task.ms
    gone: set[int] = set()
    for thread in threads.values():
        tops, called, place = list(thread), list(thread.values()), 0
        while place < len(tops):
            if called[place : place + len(names)] == list(names):
                gone.update(sorted(tops[place : place + len(names)], key=work.__getitem__)[:-1])
                place += len(names) - 1
            place += 1
    return [
        _emptied(task) if task.top in gone and task.kind != "collective" else task
        for task in program
    ]


def without_collectives(program: Program) -> Program:
    return [_emptied(task) if task.kind == "collective" else task for task in program]


def _emptied(task: Task) -> Task:
    """It takes no time, but stays in the graph to pass on what it waited for."""
    after = tuple((key, ms if key == ORIGIN else min(ms, 0.0)) for key, ms in task.after)
    return replace(task, ms=0.0, gap=0.0, meets=False, after=after)


def with_network(program: Program, old: Network, new: Network, ranks: int) -> Program:
    """Collectives of an unknown size change as one of the usual size does."""
    sizes = sorted(size for _, size, _ in old._samples if size > 0)

    def moved(task: Task) -> Task:
        if task.kind != "collective":
            return task
        if task.message_bytes > 0 and new is not old:
            return replace(task, ms=new.ms(task.name, task.message_bytes, ranks))
        size = task.message_bytes if task.message_bytes > 0 or not sizes else sizes[len(sizes) // 2]
        return replace(task, ms=task.ms * new.ms(task.name, size, ranks) / old.ms(task.name, size))

    return [moved(task) for task in program]


def with_data_parallel(
    program: Program, network: Network, ranks: int, batch_scale: float
) -> Program:
    """What DistributedDataParallel adds to a step that ran alone."""
    on_gpu = any(task.kind == "kernel" for task in program)
    lane = "communication" if on_gpu else GLOO_LANE
    starts = (NODE_PREFIX, ACCUMULATE)
    nodes = (n for n, one in enumerate(program, 1) if one.path and one.path[0].startswith(starts))
    last = max(nodes, default=len(program))
    ready: dict[bool, int] = {}
    """The keys of the last work in backward, on the host and on a device."""
    awaited: tuple[tuple[int, float], ...] = ()
    result: Program = []
    sparse = {
        place: (table, count * batch_scale)
        for place, (table, count) in _sparse_gradients(program).items()
    }
    # The update of a table now also covers the rows that other ranks looked up.
    growth = {table: distinct_rows(table[0], ranks * n) / n for table, n in sparse.values()}
    bucket = dense = 0.0
    limit = _FIRST_BUCKET_BYTES

    def exchange(kind: str, size: float) -> Task:
        ms = network.ms(kind, size, ranks)
        after = tuple((key, 0.0) for key in ready.values())
        task = Task("collective", kind, ms, lane, _EXCHANGE, after, message_bytes=size)
        return replace(task, host_share=network._host_share)

    def copy(size: float) -> list[Task]:
        if not network._copy_bytes_per_ms > 0 or on_gpu:
            return []
        name = "DDP bucket copy"
        ready[True] = _COPY
        return [Task("work", name, size / network._copy_bytes_per_ms, key=_COPY, path=(name,))]

    for place, task in enumerate(program, 1):
        if task.kind == "work":
            rows = growth.get(_first_shape(task), 1) if task.phase == "optimizer" else 1
            task = replace(task, ms=_beside_another_rank(task, network) * rows)
        if awaited and task.kind == "kernel":
            task, awaited = replace(task, after=task.after + awaited), ()
        if task.key is not None and (task.phase == "backward" or task.kind == "kernel"):
            ready[task.kind in ON_HOST] = task.key
        result.append(task)
        if place in sparse:
            table, count = sparse[place]
            result.append(exchange(SPARSE_ALL_REDUCE, count * table[1] * _GRADIENT_ITEM_BYTES))
        elif gradient := _gradient_of(task):
            size = math.prod(gradient) * _GRADIENT_ITEM_BYTES
            result += copy(size)
            bucket, dense = bucket + size, dense + size
        if bucket >= limit or (bucket and place == last):
            result.append(exchange(ALL_REDUCE, bucket))
            bucket, limit = 0, _BUCKET_BYTES
        if place == last and ready and (dense or sparse):
            awaited = ((_EXCHANGE, 0.0),)
            if not on_gpu:
                result += [Task("overhead", "wait", after=awaited), *copy(dense)]
    return result


def _beside_another_rank(task: Task, network: Network) -> float:
    """Only the time that its bytes take to stream competes for the memory's bandwidth."""
    streaming = 0.0
    is_heavy = any(family_of(name) in (GEMM, CONVOLUTION) for name in task.path)
    # A copy reads and writes its size, and was timed beside another.
    alone = 2 * network._copy_bytes_per_ms * network._memory_slowdown
    if not is_heavy and task.operator and task.operator.bytes > 0 < alone:
        streaming = min(task.ms, task.operator.bytes / alone)
    return streaming * network._memory_slowdown + (task.ms - streaming) * network._compute_slowdown


def _sparse_gradients(program: Program) -> dict[int, tuple[tuple[int, ...], int]]:
    """The table's shape and its lookups, by the place, from 1, where its gradient is ready."""
    found, lookups = {}, []
    for place, task in enumerate(program, 1):
        if task.name == _SPARSE_BACKWARD and task.operator and not task.resumed:
            lookups += tensors_of(task.operator.shapes)[1:2]
        elif lookups and len(table := _gradient_of(task)) == 2:
            found[place] = table, max(1, math.prod(lookups.pop(0)))
    return found


def _gradient_of(task: Task) -> tuple[int, ...]:
    return _first_shape(task) if task.name == ACCUMULATE and not task.resumed else ()


def _first_shape(task: Task) -> tuple[int, ...]:
    shapes = tensors_of(task.operator.shapes) if task.operator else []
    return tuple(shapes[0]) if shapes else ()
