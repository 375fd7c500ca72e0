"""Small stand-ins for large tensors, by which results from two processes are compared."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dlprof_jupyter.trials.gap import Gap


class Sketch(NamedTuple):
    """Evenly spaced values, and the root mean square of all."""

    shape: tuple[int, ...]
    values: NDArray[np.float64]
    size: float


def gap_between(original: NDArray[np.float64], other: NDArray[np.float64]) -> Gap:
    if not (gaps := np.abs(minus(original, other))).any():
        return Gap()
    gaps = np.nan_to_num(gaps, nan=math.inf, posinf=math.inf)
    size = max(root_mean_square(original), 1e-300)
    return Gap(float(gaps.max()), math.sqrt(np.square(gaps).mean()) / size)


def minus(one: NDArray[np.float64], other: NDArray[np.float64]) -> NDArray[np.float64]:
    """Equal infinities, as in masks, are no difference."""
    with np.errstate(invalid="ignore"):
        return np.where((one == other) | (np.isnan(one) & np.isnan(other)), 0, one - other)


def is_numeric(leaf: Any) -> bool:
    return not isinstance(leaf, np.ndarray) or leaf.dtype.kind in "fiub"


def sketch_of(tensor: Tensor, count: int) -> Sketch:
    tensor = tensor.detach().to_padded_tensor(0) if tensor.is_nested else tensor.detach()
    flat = _flat(tensor)
    values = values_of(flat, count)
    size = float(torch.linalg.vector_norm(flat.float())) / math.sqrt(max(1, len(flat)))
    finite_size = size if math.isfinite(size) else root_mean_square(values)
    return Sketch(tuple(tensor.shape), values, finite_size)


def values_of(tensor: Tensor, count: int) -> NDArray[np.float64]:
    flat = _flat(tensor.detach())
    # An odd spacing does not stay in one column of a matrix whose width is a power of two.
    return flat[:: len(flat) // count | 1].double().numpy().copy()


def _flat(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()


def root_mean_square(values: NDArray[np.float64]) -> float:
    finite = values[np.isfinite(values)]
    return math.sqrt(np.square(finite).mean()) if finite.size else 0.0
