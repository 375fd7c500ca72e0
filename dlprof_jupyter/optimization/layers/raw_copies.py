"""Constructors such as `torch.Tensor(x)` ask no `__torch_function__`, and would keep x's layout."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dlprof_jupyter.native.loading import library
from dlprof_jupyter.torch_compat.raw_entries import RAW_COPIES_KEY, handle_of


class RawCopies:
    """They give a flagged tensor to `prepare` first. Without the native code, flags do nothing."""

    def __init__(self, prepare: Callable[[Tensor], None]) -> None:
        self._set_flag: Any = None
        if (native := library("raw_copies")) is not None:
            self._set_flag = native.functions.set_flag
            self._set_flag.argtypes = (ctypes.c_void_p, ctypes.c_bool)
            self._kernels: Any = torch.library.Library("dlprof_raw_copies", "IMPL")
            self._kernels.impl("prepare", prepare, RAW_COPIES_KEY)

    def flag(self, tensor: Tensor, is_on: bool) -> None:
        if self._set_flag:
            self._set_flag(handle_of(tensor), is_on)
