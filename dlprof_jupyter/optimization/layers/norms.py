"""The scale and shift of a norm whose statistics are fixed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dlprof_jupyter.nn import FrozenBatchNorm2d
from dlprof_jupyter.optimization.layers.derived import Derived
from dlprof_jupyter.optimization.layers.guards import is_plain_float, needs_gradient
from dlprof_jupyter.optimization.operator_names import operators_named
from dlprof_jupyter.optimization.purity import ARITHMETIC, NotAFormula, Only, Reads
from dlprof_jupyter.torch_compat.module_calls import is_bare

ACTIVATIONS = {kind: kind.forward for kind in (nn.ReLU, nn.ReLU6)}
"""Those that may lie between two merged convolutions."""
_FIXED_IN_EVAL = (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward, nn.InstanceNorm2d.forward)
_ALWAYS_FIXED = FrozenBatchNorm2d.forward
_OPERATORS = ARITHMETIC | operators_named("view reshape unsqueeze getitem batch_norm")
_OPERATORS.add(Tensor.dtype.__get__)  # type: ignore[attr-defined]
# Large, so that the shift does not drown the scale.
_PROBE = 4096.0


class Affine:
    """Equal only to itself, so that what is made from it can be kept under it."""

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        self.scale, self.shift = scale, shift


def is_norm(module: nn.Module) -> bool:
    statistics = (getattr(module, name, None) for name in ("running_mean", "running_var"))
    return all(isinstance(one, Tensor) for one in statistics)


class FixedNorm:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._affine: Derived[Affine | None] = Derived()
        self._reads: Reads | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FixedNorm, (self._module,)

    def affine(self) -> Affine | None:
        """None if a call would now do anything else, or needs a gradient for the norm itself."""
        norm, forward = self._module, type(self._module).forward
        if not is_bare(norm) or (forward is _ALWAYS_FIXED and norm.relu):
            return None
        if forward is _ALWAYS_FIXED or forward in _FIXED_IN_EVAL:
            if forward is not _ALWAYS_FIXED and (norm.training or not norm.track_running_stats):
                return None
            statistics = (norm.running_mean, norm.running_var)
            sources = [*statistics, *(one for one in (norm.weight, norm.bias) if one is not None)]
            make, settings = partial(_by_formula, norm), norm.eps
        else:
            try:
                if self._reads is None or not self._reads.hold():
                    self._reads = Reads(norm.forward, _OPERATORS)
            except NotAFormula:
                return None
            sources, make, settings = self._reads.tensors, partial(_by_probing, norm), self._reads
        if needs_gradient(*sources) or not all(map(is_plain_float, sources)):
            return None
        return self._affine.get(sources, make, settings)


def _by_formula(norm: Any) -> Affine | None:
    scale = (norm.running_var + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    shift = -norm.running_mean * scale
    return Affine(scale, shift if norm.bias is None else shift + norm.bias)


def _by_probing(norm: Any) -> Affine | None:
    """Reads them off a class that we do not know, such as a detector's frozen batch norm."""
    channels, random = len(norm.running_mean), torch.Generator().manual_seed(0)
    ends = torch.tensor([0, _PROBE]).float().view(2, 1, 1, 1).repeat(1, channels, 1, 1)
    images = torch.randn(3, channels, 5, 7, generator=random, dtype=torch.float32)
    try:
        with Only(_OPERATORS, protected=None):
            at_ends, outputs = norm.forward(ends), norm.forward(images)
        shift, far = at_ends.view(2, channels, 1, 1)
    except Exception:
        return None
    scale = (far - shift) / _PROBE
    if outputs.shape != images.shape or outputs.dtype != images.dtype:
        return None
    agrees = (images * scale + shift - outputs).norm() <= 1e-5 * outputs.norm()
    return Affine(scale.flatten(), shift.flatten().clone()) if agrees else None
