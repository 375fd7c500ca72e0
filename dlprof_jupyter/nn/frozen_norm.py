"""Batch normalisation whose statistics and affine terms never change."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.jit import is_scripting  # type: ignore[attr-defined]

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.native.loading import library
from dlprof_jupyter.torch_compat.call_context import has_modes
from dlprof_jupyter.torch_compat.eager import is_batched_gradient, is_plain_cpu, is_traced

# Below this, calling the kernel costs more than the pass that it saves.
_FEWEST_ELEMENTS = 1 << 15


class FrozenBatchNorm2d(torch.nn.Module):
    """Loads the state of torchvision's class of this name, or of a `BatchNorm2d`.

    It adds a `residual` to its result and then applies a ReLU, if asked to, in the same pass.
    """

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    relu = False

    def __init__(self, num_features: int, eps: float = 1e-5, *, relu: bool = False) -> None:
        super().__init__()
        self.num_features, self.eps, self.relu = num_features, eps, relu
        for name, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            self.register_buffer(name, torch.full((num_features,), float(value)))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(x, Tensor) and (x.dim() != 4 or x.shape[1] != self.num_features):
            raise ArgumentError(
                f"Expected a shape of [N, {self.num_features}, H, W], not {list(x.shape)}."
            )
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        shift = self.bias - self.running_mean * scale
        if not is_scripting() and _suits_native_code(x, residual, scale, shift):
            return _in_one_pass(x, residual, scale, shift, self.relu)
        # One full-size tensor is made, and unlike batch_norm this keeps none for backward.
        result = (x * scale[:, None, None]).add_(shift[:, None, None])
        if not isinstance(x, Tensor) or x.is_floating_point():
            # As in BatchNorm2d, a narrow input is worked on in the statistics' type.
            result = result.to(x.dtype)
        if residual is not None:
            result = result + residual
        return result.relu_() if self.relu else result

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}" + ", relu=True" * self.relu

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.pop(f"{prefix}num_batches_tracked", None)
        super()._load_from_state_dict(state, prefix, *rest)


@torch.jit.unused
def _suits_native_code(x: Tensor, residual: Tensor | None, scale: Tensor, shift: Tensor) -> bool:
    if is_traced() or has_modes():
        return False
    images = (x,) if residual is None else (x, residual)
    return (
        all(is_plain_cpu(one) and one.dtype is torch.float32 for one in (*images, scale, shift))
        and not (x.is_nested or scale.requires_grad or shift.requires_grad)
        and x.numel() >= _FEWEST_ELEMENTS
        and scale.shape == shift.shape == x.shape[1:2]
        and (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last))
        and images[-1].shape == x.shape
        and all(unpack_dual(one).tangent is None for one in images)
        and library("frozen_norm") is not None
    )


@torch.jit.unused
def _in_one_pass(
    x: Tensor, residual: Tensor | None, scale: Tensor, shift: Tensor, relu: bool
) -> Tensor:
    result: Tensor = _FrozenNorm.apply(x, residual, scale, shift, relu)  # type: ignore[no-untyped-call]
    return result


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Any, scale: Tensor, shift: Tensor, relu: bool
    ) -> Any:
        result = torch.ops.dlprof_frozen_norm.forward(x, scale, shift, residual, relu)
        ctx.save_for_backward(scale, result if relu else None)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (scale, result), has_residual = ctx.saved_tensors, ctx.needs_input_grad[1]
        if result is None or torch.is_grad_enabled() or is_batched_gradient(upstream):
            passed = upstream if result is None else upstream.masked_fill(result <= 0, 0)
            gradients = passed * scale[:, None, None], passed if has_residual else None
        else:
            gradients = torch.ops.dlprof_frozen_norm.backward(upstream, result, scale, has_residual)
        return *gradients, None, None, None
