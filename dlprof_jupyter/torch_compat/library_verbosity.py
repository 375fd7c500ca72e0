"""Switches the logs of oneDNN and MKL."""

from typing import Any

import torch

_C: Any = torch._C


def set_library_verbosity(onednn: int, mkl: int) -> None:
    if torch.backends.mkldnn.is_available():
        _C._verbose.mkldnn_set_verbose(onednn)
    if torch.backends.mkl.is_available():
        _C._verbose.mkl_set_verbose(mkl)
