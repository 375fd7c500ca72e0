"""Hands a tensor's memory to another library."""

from typing import Any

import numpy as np
from torch import Tensor

from dlprof_jupyter.torch_compat.write_watch import address_of


class _Memory:
    __slots__ = ("__array_interface__", "owner")


def array_over(tensor: Tensor, shape: tuple[int, ...], element: str) -> Any:
    """Of a contiguous tensor. `.numpy()` would count as a write, and forbid resizing for good."""
    memory: Any = _Memory()
    memory.owner, data = tensor, (address_of(tensor), False)
    memory.__array_interface__ = {"data": data, "shape": shape, "typestr": element, "version": 3}
    return np.asarray(memory)
