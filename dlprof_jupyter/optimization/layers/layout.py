"""Activations that are stored channels-last, although the user's code has them contiguous."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dlprof_jupyter.optimization.layers import region
from dlprof_jupyter.optimization.layers.guards import PLAIN_TYPES
from dlprof_jupyter.optimization.operator_names import is_in_place, operators_named
from dlprof_jupyter.torch_compat.call_context import (
    hidden_from_compiler,
    is_watched,
    without_subclasses,
    without_subclasses_or_modes,
)

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


_CONVOLUTIONS = operators_named("conv2d conv3d conv_transpose2d conv_transpose3d")
# These give the same values in any layout, draw no random numbers by it, and return no view.
# group_norm is left out: channels-last, it loses precision, and its backward pass can crash.
_ANY_LAYOUT = _CONVOLUTIONS | operators_named(
    "add sub mul div truediv neg pow sqrt rsqrt exp abs clamp mean sum cat concat pad "
    "relu relu6 leaky_relu prelu elu selu gelu silu mish hardtanh hardswish hardsigmoid sigmoid "
    "tanh batch_norm interpolate pixel_shuffle max_pool2d max_pool3d avg_pool2d "
    "avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d dropout2d dropout3d"
)
_IN_PLACE = set(filter(is_in_place, _ANY_LAYOUT))
_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "requires_grad")
_QUESTIONS = operators_named("size dim numel len is_floating_point") | {
    getattr(Tensor, name).__get__ for name in _PROPERTIES
}


class Relaid(region.Special):
    """Only the operators listed above see its layout. For any other it is made contiguous first."""

    @hidden_from_compiler
    def make_ordinary(self) -> None:
        self.__class__ = Tensor  # type: ignore[assignment]
        with without_subclasses_or_modes(), torch.inference_mode(self.is_inference()):
            region.raw_copies().flag(self, False)
            if not is_standard(self):
                # It keeps its place in autograd's graph, and so do the gradients that pass it.
                self.data = self.data.clone(memory_format=torch.contiguous_format)
            if self.requires_grad:
                _keep_gradient_contiguous(self)

    @classmethod
    @hidden_from_compiler
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _QUESTIONS or _is_idle_dropout(func, kwargs):
            with without_subclasses():
                return func(*args, **kwargs)
        # torch's Python functions list plain tensors too, such as a batch norm's statistics.
        is_ours = all(kind in (cls, Tensor) for kind in types)
        if func in _ANY_LAYOUT and is_ours and region.is_inside() and not is_watched():
            with without_subclasses():
                if (operands := _operands(func, args, kwargs)) is not None:
                    return marked(func(*operands, **kwargs))
        region.make_ordinary((args, kwargs))
        return func(*args, **kwargs)


def is_standard(tensor: Tensor) -> bool:
    """Contiguous, also by the strides of axes of size 1, from which torch guesses a layout."""
    return tensor.layout is torch.strided and tensor.stride() == _standard_strides(tensor.shape)


def is_last(images: Tensor) -> bool:
    return images.is_contiguous(memory_format=torch.channels_last) and not images.is_contiguous()


def relaid(images: Tensor) -> Tensor:
    """A channels-last copy of a standard tensor, for use inside a region."""
    copy: Tensor = marked(_converted(images))
    return copy


def marked(result: Any) -> Any:
    """For the result of an operator that would have been standard."""
    if type(result) is Tensor:
        if result.dim() not in FORMATS:
            return result.contiguous()
        region.raw_copies().flag(result, True)
        result.__class__ = Relaid
    return result


@lru_cache(maxsize=1024)
def _standard_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * max(size, 1))
    return tuple(reversed(strides[:-1]))


def _converted(tensor: Tensor) -> Tensor:
    copy = tensor.clone(memory_format=FORMATS[tensor.dim()])
    if copy.requires_grad:
        _keep_gradient_contiguous(copy)
    return copy


def _keep_gradient_contiguous(tensor: Any) -> None:
    tensor.register_hook(_contiguous)


def _contiguous(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()


def _is_idle_dropout(func: Any, kwargs: dict[str, Any]) -> bool:
    return func is functional.dropout and not (kwargs["training"] and kwargs["p"])


def _operands(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
    """None if the result would not be ours: written to another tensor, or laid out like one."""
    if not args or "out" in kwargs or (func in _IN_PLACE and type(args[0]) is not Relaid):
        return None
    is_joining = type(args[0]) in (list, tuple)
    for one in (*(args[0] if is_joining else args), *kwargs.values()):
        if type(one) in PLAIN_TYPES and (one.is_nested or not is_standard(one)):
            return None
    if is_joining:
        return [list(map(_alike, args[0])), *args[1:]]
    if func in _CONVOLUTIONS and len(args) > 1 and args[1].shape[2:].numel() == 1:
        # Filters of 1 × 1 are the same in both layouts.
        return list(args)
    return list(map(_alike, args))


def _alike(operand: Any) -> Any:
    """Converted here and not by torch, so that its gradient comes back in its own layout."""
    is_image = type(operand) in PLAIN_TYPES and operand.dim() in FORMATS
    return _converted(operand) if is_image else operand
