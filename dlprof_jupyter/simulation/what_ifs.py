"""Changes to a program: batch size, ranks, bandwidth, and operators made faster or fused."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from dlprof_jupyter.analysis.events import NODE_PREFIX
from dlprof_jupyter.analysis.lookups import distinct_rows
from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.simulation.collectives import Network
from dlprof_jupyter.simulation.kernel_models import (
    CONVOLUTION,
    GEMM,
    KernelModels,
    family_of,
    tensors_of,
)
from dlprof_jupyter.simulation.reading import GLOO_LANE, end_of_backward
from dlprof_jupyter.simulation.tasks import (
    ACCUMULATE,
    ALL_REDUCE,
    ALL_TO_ALL,
    SPARSE_ALL_REDUCE,
    Program,
    Task,
)

_COMPUTING = ("kernel", "work")
_REDUCER = "reducer::"
_SPARSE_BACKWARD = "aten::embedding_sparse_backward"
# DistributedDataParallel's defaults.
_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 1 << 20, 25 << 20
_GRADIENT_ITEM_BYTES = 4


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
        if task.kind in _COMPUTING:
            now, then = (task.operator and models.ms(task.operator, x) for x in (1, scale))
            return replace(task, ms=task.ms * (then / now if now and then else scale))
        grows = task.kind == "copy" or task.phase == "data"
        return replace(task, ms=task.ms * scale) if grows else task

    return [scaled(task) for task in program]


def with_faster(program: Program, factors: Mapping[str, float]) -> Program:
    def quicker(task: Task) -> Task:
        if task.kind not in (*_COMPUTING, "copy", "collective"):
            return task
        found = (factors[name] for name in {task.name, *task.path} & factors.keys())
        return replace(task, ms=task.ms / math.prod(found))

    return [quicker(task) for task in program]


def with_fused(program: Program, names: Sequence[str]) -> Program:
    """Outermost operators that follow each other become the longest of them: the best case."""
    groups = [list(tasks) for _, tasks in groupby(program, key=lambda task: task.top)]
    fused: Program = []
    place = 0
    while place < len(groups):
        run = groups[place : place + len(names)]
        if [group[0].path[:1] for group in run] != [(name,) for name in names]:
            fused += groups[place]
            place += 1
            continue
        kept = max(run, key=lambda group: sum(one.ms for one in group if one.kind in _COMPUTING))
        for group in run:
            fused += [t for t in group if group is kept or t.kind in ("collective", "wait", "sync")]
        place += len(names)
    if len(fused) == len(program):
        raise ArgumentError(
            f"fuse names {', '.join(names)}, but the step never calls these one after another as "
            "outermost operators. The Timeline view shows their order."
        )
    return fused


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
    streams = [task.lane for task in program if task.kind == "kernel"]
    lane = "communication" if streams else GLOO_LANE
    last = end_of_backward(program)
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
        return Task(
            "collective", kind, ms, lane, message_bytes=size, host_share=network._host_share
        )

    def copy(size: float) -> list[Task]:
        if not network._copy_bytes_per_ms > 0 or streams:
            return []
        name = "DDP bucket copy"
        return [Task("work", name, size / network._copy_bytes_per_ms, path=(name,))]

    for place, task in enumerate(program, 1):
        if task.kind == "work":
            rows = growth.get(_first_shape(task), 1) if task.phase == "optimizer" else 1
            task = replace(task, ms=_beside_another_rank(task, network) * rows)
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
        if place == last:
            result += [Task("wait" if streams else "sync", "wait", lane=lane), *copy(dense)]
    if not dense and not sparse:
        raise ArgumentError(
            "ranks needs the sizes of the gradients, and this step shows none. Profile a training "
            "step, with record_shapes=True if it is a trace."
        )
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
        if task.name == _SPARSE_BACKWARD and task.operator:
            lookups += tensors_of(task.operator.shapes)[1:2]
        elif lookups and len(table := _gradient_of(task)) == 2:
            found[place] = table, max(1, math.prod(lookups.pop(0)))
    return found


def _gradient_of(task: Task) -> tuple[int, ...]:
    return _first_shape(task) if task.name == ACCUMULATE else ()


def _first_shape(task: Task) -> tuple[int, ...]:
    shapes = tensors_of(task.operator.shapes) if task.operator else []
    return tuple(shapes[0]) if shapes else ()
