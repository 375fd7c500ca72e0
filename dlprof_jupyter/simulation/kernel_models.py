"""An operator's time from its shapes: a start-up cost, arithmetic and memory traffic.

The three rates are fitted to the same operator on other shapes or, where there are too few, to its
family: GEMM, convolution, embedding lookup or memory-bound. The nearest shapes correct the rest.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from statistics import median
from typing import Any

import numpy as np
from scipy.optimize import nnls

from dlprof_jupyter.simulation.tasks import COMPUTING, Operator, Program

GEMM, CONVOLUTION, EMBEDDING, MEMORY = "GEMM", "convolution", "embedding lookup", "memory-bound"
_ITEM_BYTES, _FEWEST_SHAPES, _NEIGHBOURS, _LEAST_SPREAD = 4, 2, 3, 2


def family_of(name: str) -> str:
    plain = name.lower()
    if "embedding" in plain or "lookup" in plain:
        return EMBEDDING
    if "conv" in plain and "convert" not in plain:
        return CONVOLUTION
    is_product = plain.endswith(("mm", "mm_", "matmul", "linear")) or "attention" in plain
    return GEMM if is_product else MEMORY


@lru_cache(maxsize=1 << 14)
def tensors_of(shapes: str) -> list[list[int]]:
    """The shapes in an operator's description, with lists of tensors opened."""

    def opened(value: Any) -> Iterable[list[int]]:
        if isinstance(value, list) and value:
            if all(isinstance(size, int) and 0 <= size < 1 << 40 for size in value):
                yield value[:16]
            else:
                for part in value:
                    yield from opened(part)

    try:
        return list(opened(json.loads(shapes)))
    except ValueError:
        return []


def demand_of(operator: Operator) -> tuple[float, float] | None:
    """FLOPs and bytes, estimated from the shapes where no formula gave them."""
    tensors, family = tensors_of(operator.shapes), family_of(operator.name)
    if not tensors:
        return None
    moved = float(_ITEM_BYTES * sum(map(math.prod, tensors)))
    flops = 0.0
    if family == EMBEDDING and len(tensors) > 1 and len(tensors[0]) == 2:
        # Only the rows that are looked up move, each in whole 32-byte sectors, with its index.
        return 0.0, math.prod(tensors[1]) * (8 + 32 * math.ceil(tensors[0][1] * _ITEM_BYTES / 32))
    if family == CONVOLUTION and len(images := [one for one in tensors if len(one) == 4]) > 1:
        # Older traces hold no strides, so each position of the smaller image counts.
        *maps, weights = images
        flops = 2.0 * math.prod(weights) * min(one[0] * one[2] * one[3] for one in maps)
    if operator.flops > 0 and family != MEMORY:
        flops = operator.flops
    return flops, operator.bytes if operator.bytes > 0 else moved


class KernelModels:
    def __init__(self, programs: Iterable[Program]) -> None:
        times = defaultdict(list)
        for program in programs:
            for operator, ms in _calls(program).values():
                times[operator.name, operator.shapes].append((operator, ms))
        self._groups: dict[str, list[tuple[str, tuple[float, float], float]]] = defaultdict(list)
        self._usual: dict[tuple[str, str], float] = {}
        for (name, shapes), calls in times.items():
            demand, ms = demand_of(calls[0][0]), median(ms for _, ms in calls)
            self._usual[name, shapes] = ms
            if demand is not None and ms > 0:
                for group in (name, family_of(name)):
                    self._groups[group].append((shapes, demand, ms))
        self._known: dict[tuple[str, str, float, bool], float | None] = {}

    def ms(self, operator: Operator, scale: float = 1, unseen: bool = False) -> float | None:
        """For `scale` times the work. With `unseen`, no time taken on these shapes is used."""
        key = (operator.name, operator.shapes, scale, unseen)
        if key not in self._known:
            self._known[key] = self._predict(operator, scale, unseen)
        return self._known[key]

    def growth(self, operator: Operator | None, scale: float) -> float:
        """Of its time, for `scale` times the work. All of it grows but the start-up cost."""
        if operator is None or not (usual := self._usual.get((operator.name, operator.shapes))):
            return scale
        fixed = min(1.0, (self.ms(operator, 0) or 0) / usual)
        return fixed + (1 - fixed) * scale

    def modelled(self, program: Program) -> tuple[Program, float]:
        """The program with kernels timed from other shapes, and the share of their time that is."""
        calls = _calls(program)
        factors = {
            call: predicted / ms
            for call, (operator, ms) in calls.items()
            if ms > 0 and (predicted := self.ms(operator, unseen=True)) is not None
        }
        whole = sum(task.ms for task in program if task.kind in COMPUTING)
        changed = [
            replace(task, ms=task.ms * factors.get(task.call, 1))
            if task.kind in COMPUTING
            else task
            for task in program
        ]
        return changed, sum(calls[call][1] for call in factors) / whole if whole else 0.0

    def _predict(self, operator: Operator, scale: float, unseen: bool) -> float | None:
        demand = demand_of(operator)
        if demand is None:
            return None
        for group in (operator.name, family_of(operator.name)):
            seen = [one for one in self._groups[group] if not unseen or one[0] != operator.shapes]
            # Shapes with the same amount of work cannot tell a start-up cost from a rate.
            work = [flops or moved for _, (flops, moved), _ in seen]
            if len(seen) >= _FEWEST_SHAPES and (unseen or max(work) >= _LEAST_SPREAD * min(work)):
                break
        else:
            return None
        terms = np.array([(1.0, *one[1]) for one in seen])
        times, units = np.array([one[2] for one in seen]), np.maximum(terms.max(axis=0), 1)
        # Between absolute errors, which see only large shapes, and relative ones.
        weights = times**-0.5
        rates = nnls(terms / units * weights[:, None], times * weights)[0] / units
        wanted = np.array([1.0, demand[0] * scale, demand[1] * scale])
        fitted = float(wanted @ rates)
        if not unseen or not fitted:
            return fitted or None
        distances = np.abs(np.log1p(terms) - np.log1p(wanted)).sum(axis=1)
        nearest = np.argsort(distances)[:_NEIGHBOURS]
        misses = np.log(times[nearest] / np.maximum(terms[nearest] @ rates, 1e-9))
        closeness = 1 / (0.1 + distances[nearest])
        return fitted * math.exp(misses @ closeness / (closeness.sum() + 0.5))


def _calls(program: Program) -> dict[int, tuple[Operator, float]]:
    calls: dict[int, tuple[Operator, float]] = {}
    for task in program:
        if task.kind in COMPUTING and task.operator is not None:
            calls[task.call] = task.operator, calls.get(task.call, (None, 0.0))[1] + task.ms
    return calls
