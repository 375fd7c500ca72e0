"""Large results in huge pages: faulting in small ones can take longer than computing them."""

import ctypes
import mmap
from functools import cache
from typing import Any

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
# glibc maps blocks from this size afresh each time, so the advice ends with the tensor.
_LARGE_BYTES = 32 << 20


def empty_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous. Linux is only advised, and may decline."""
    result = tensor.new_empty(tensor.shape, dtype=dtype)
    if result.nbytes >= _LARGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -result.data_ptr() % _HUGE_PAGE
        length = (result.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _madvise()(result.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)
    return result


@cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function
