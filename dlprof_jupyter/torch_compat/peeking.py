"""Reads a small tensor from inside the user's call, without leaving a trace.

`.numpy()` and `.tolist()` run operators, which a profile would show, and the first also fixes the
storage's size for good.
"""

import ctypes
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_TYPES = {
    torch.int64: np.int64,
    torch.int32: np.int32,
    torch.uint8: np.uint8,
    torch.bool: np.bool_,
    torch.float32: np.float32,
}


def peek(tensor: object) -> NDArray[Any] | None:
    """A copy of the values. None for a GPU's, since reading those would wait for it."""
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.dtype not in _TYPES:
        return None
    if not tensor.numel():
        return None
    size, strides = tensor.element_size(), tensor.stride()
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, strides, strict=True))
    if not (address := tensor.data_ptr()):
        return None
    memory = bytearray(ctypes.string_at(address, span * size))
    steps = [step * size for step in strides]
    return np.ndarray(tuple(tensor.shape), _TYPES[tensor.dtype], memory, strides=steps)
