"""Batch normalisation whose statistics and affine terms never change."""

from typing import Any

import torch
from torch import Tensor

from dlprof_jupyter.base.errors import ArgumentError


class FrozenBatchNorm2d(torch.nn.Module):
    """Loads the state of torchvision's class of this name, or of a `BatchNorm2d`."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.num_features, self.eps = num_features, eps
        for name, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            self.register_buffer(name, torch.full((num_features,), float(value)))

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and (x.dim() != 4 or x.shape[1] != self.num_features):
            raise ArgumentError(
                f"Expected a shape of [N, {self.num_features}, H, W], not {list(x.shape)}."
            )
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        shift = self.bias - self.running_mean * scale
        # One full-size tensor is made, and unlike batch_norm this keeps none for backward.
        result = (x * scale[:, None, None]).add_(shift[:, None, None])
        if isinstance(x, Tensor) and not x.is_floating_point():
            return result
        # As in BatchNorm2d, a narrow input is worked on in the statistics' type and rounded once.
        return result.to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.pop(f"{prefix}num_batches_tracked", None)
        super()._load_from_state_dict(state, prefix, *rest)
