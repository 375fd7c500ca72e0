"""oneDNN's own entry points in torch, which can take packed weights."""

import os
import platform
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_OPS: Any = torch.ops.mkldnn
_BACKEND: Any = torch.backends.mkldnn
_IS_BUILT_IN: bool = _BACKEND.is_available()
# torch 2.8 has one precision for all.
_KINDS = ("matmul", "conv", "rnn") if hasattr(_BACKEND, "matmul") else ()

Geometry = tuple[Sequence[int], Sequence[int], Sequence[int], int]
"""Padding, stride, dilation and groups."""
# Its fused ReLU turns NaN into zero, which would hide a model that has diverged.
_NO_ACTIVATION: Any = ("none", [], "")


def is_on() -> bool:
    return _IS_BUILT_IN and torch._C._get_mkldnn_enabled()


def float32_precisions() -> tuple[str, ...]:
    if not _KINDS:
        return (torch.get_float32_matmul_precision(),)
    return tuple(getattr(_BACKEND, kind).fp32_precision for kind in _KINDS)


def set_float32_precisions(precisions: Sequence[str]) -> None:
    if not _KINDS:
        torch.set_float32_matmul_precision(*precisions)
    for kind, precision in zip(_KINDS, precisions, strict=False):
        getattr(_BACKEND, kind).fp32_precision = precision


def takes_bf16() -> bool:
    return _IS_BUILT_IN and bool(_OPS._is_mkldnn_bf16_supported())


def only_converts_bf16() -> bool:
    """With AVX-NE-CONVERT and no AVX-512, oneDNN takes bf16, but not for a backward pass."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", ""))
    has_avx512 = torch.cpu._is_avx512_supported() and not limit.upper().startswith("AVX2")
    return is_x86 and takes_bf16() and not has_avx512


def convolve(images: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    result: Tensor = _OPS._convolution_pointwise(
        images, weight, _dense(bias), *geometry, *_NO_ACTIVATION
    )
    return result


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = _OPS._linear_pointwise(inputs, weight, _dense(bias), *_NO_ACTIVATION)
    return result


def _dense(bias: Tensor | None) -> Tensor | None:
    """These operators ignore its strides."""
    return None if bias is None else bias.contiguous()


def packed_filters(weight: Tensor, geometry: Geometry, input_shape: Sequence[int]) -> Tensor:
    result: Tensor = _OPS._reorder_convolution_weight(weight.detach(), *geometry, input_shape)
    return result


def packed_matrix(weight: Tensor, rows: int) -> Tensor:
    result: Tensor = _OPS._reorder_linear_weight(weight.detach().contiguous(), rows)
    return result
