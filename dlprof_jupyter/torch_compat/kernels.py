"""Kernels that torch has under private names only."""

from operator import attrgetter
from typing import Any

import torch

EXTENSION_PATH = torch._C.__file__
"""A library through which the symbols of all that torch is linked to can be found."""

int8_product = torch._int_mm
foreach_add_ = torch._foreach_add_
foreach_mul = torch._foreach_mul
foreach_norm = torch._foreach_norm
fused_adam_ = torch._fused_adam_

_LIBRARY_OPERATORS = {
    "convolution": "mkldnn._convolution_pointwise",
    "convolution_add": "mkldnn._convolution_pointwise.binary",
    "convolution_add_": "mkldnn._convolution_pointwise_.binary",
    "deconvolution": "mkldnn._convolution_transpose_pointwise",
    "pack_filters": "mkldnn._reorder_convolution_weight",
    "linear": "mkldnn._linear_pointwise",
    "mkl_pack_matrix": "mkl._mkl_reorder_linear_weight",
    "mkl_linear": "mkl._mkl_linear",
}


def library_operator(name: str) -> Any:
    """One of oneDNN or MKL, with no Python around it. AttributeError if this build lacks it."""
    return attrgetter(_LIBRARY_OPERATORS[name])(torch.ops)
