"""Runs the rows of a padded batch in groups of like length, each without its padding."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dlprof_jupyter.optimization.engines.program import Interface, Padding

# A call reads all weights once, which takes about as long as computing this many tokens.
_TOKENS_A_CALL, _LEAST_SAVING, _SHORTEST = 24, 0.05, 2

Group = tuple[NDArray[np.intp], int]
"""Its rows, and their length."""


def possible_padding(interface: Interface, inputs: Sequence[Tensor]) -> Padding | None:
    """Going by names and shapes. Whether the model really ignores it is the caller's to check."""
    # Labels or flags might agree by chance.
    if not interface.counts_from_the_start or {*interface.output_types} != {"float32"}:
        return None
    written = iter(interface.sizes.inputs)
    shapes = [[next(written) for _ in one.shape] for one in inputs]
    masks = (n for n, name in enumerate(interface.inputs[: len(inputs)]) if "mask" in name)
    mask = next((n for n in masks if len({*shapes[n]} & interface.sizes.symbols.keys()) == 2), None)
    if mask is None or len(shapes[mask]) != 2 or interface.sizes.numbers or interface.counters:
        return None
    batch, length = shapes[mask]
    is_by_row = all(shape[:1] == [batch] for shape in (*shapes, *interface.sizes.outputs))
    rests = [*(shape[1:] for shape in interface.sizes.outputs), *(shape[2:] for shape in shapes)]
    if not is_by_row or any(length in size or batch in size for rest in rests for size in rest):
        return None
    return Padding(mask, [n for n, shape in enumerate(shapes) if shape[1:2] == [length]])


def groups_of(mask: Tensor) -> list[Group] | None:
    """None unless each row is ones and then zeros, and groups would save enough."""
    flags = np.array(mask.tolist())
    lengths = np.count_nonzero(flags, axis=1)
    if lengths.sum() > (1 - _LEAST_SAVING) * flags.size or not lengths.all():
        return None
    if not np.array_equal(flags, np.arange(flags.shape[1]) < lengths[:, None]):
        return None
    lengths = lengths.clip(_SHORTEST)
    cost, ends = _cheapest_cuts(*np.unique(lengths, return_counts=True))
    if cost > (1 - _LEAST_SAVING) * (flags.size + _TOKENS_A_CALL):
        return None
    ranges = zip([0, *ends], ends, strict=False)
    return [(np.flatnonzero((low < lengths) & (lengths <= high)), high) for low, high in ranges]


def _cheapest_cuts(lengths: NDArray[np.intp], counts: NDArray[np.intp]) -> tuple[int, list[int]]:
    rows = np.concatenate([[0], np.cumsum(counts)])
    costs, starts = np.zeros(len(rows), int), np.zeros(len(rows), int)
    for end, length in enumerate(lengths, 1):
        options = costs[:end] + (rows[end] - rows[:end]) * length + _TOKENS_A_CALL
        starts[end], costs[end] = options.argmin(), options.min()
    return int(costs[-1]), [int(lengths[end - 1]) for end in _ends(starts)][::-1]


def _ends(starts: NDArray[np.intp]) -> Iterator[int]:
    end = len(starts) - 1
    while end:
        yield end
        end = starts[end]
