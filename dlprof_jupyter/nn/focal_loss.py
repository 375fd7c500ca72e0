"""Focal loss (Lin et al., 2017) with an explicit backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.nn.focal_chunks import FocalChunks
from dlprof_jupyter.nn.huge_pages import empty_like
from dlprof_jupyter.torch_compat.eager import is_batched_gradient, is_plain_cpu, is_traced

# Up to here, calls cost more than arithmetic, and ordinary operators need the fewest.
_SMALL_ELEMENTS = 32_768


def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Tensor:
    """The loss of logits `inputs` against `targets` between 0 and 1, as in torchvision.

    `alpha` weighs positives against negatives, unless it is negative. `gamma` is the power that
    plays down easy examples. `reduction` is "none", "mean" or "sum".
    """
    if reduction not in ("none", "mean", "sum"):
        raise ArgumentError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}.")
    if inputs.shape != targets.shape:
        raise ArgumentError(
            f"The targets' shape {list(targets.shape)} is not the inputs' {list(inputs.shape)}."
        )
    if not inputs.is_floating_point():
        raise ArgumentError(f"The inputs must be floating-point logits, not {inputs.dtype}.")
    if inputs.dtype == targets.dtype == torch.float32 and inputs.numel() <= _SMALL_ELEMENTS:
        return _composed(inputs, targets, alpha, gamma, reduction, torch.float32)
    given = torch.promote_types(inputs.dtype, targets.dtype)
    wide = torch.promote_types(given, torch.float32)
    is_autocast = not inputs.is_meta and torch.is_autocast_enabled(inputs.device.type)
    result_type = wide if is_autocast else given
    if not _suits_chunks(inputs, targets, alpha, gamma):
        return _composed(inputs, targets, alpha, gamma, reduction, wide).to(result_type)
    chunks = FocalChunks(alpha, gamma, reduction, wide, result_type)
    if inputs.requires_grad and torch.is_grad_enabled():
        loss: Tensor = _FocalLoss.apply(inputs, targets, chunks)  # type: ignore[no-untyped-call]
        return loss
    return chunks.loss(inputs.detach(), targets)


def _suits_chunks(inputs: Tensor, targets: Tensor, alpha: object, gamma: object) -> bool:
    return (
        not is_traced()
        and is_plain_cpu(inputs)
        and is_plain_cpu(targets)
        and not targets.requires_grad
        and inputs.numel() > _SMALL_ELEMENTS
        and isinstance(alpha, int | float)
        and isinstance(gamma, int | float)
        and gamma >= 0
    )


def _composed(
    inputs: Tensor, targets: Tensor, alpha: float, gamma: float, reduction: str, wide: torch.dtype
) -> Tensor:
    """From ordinary operators, which every device, compiler and order of derivative can take."""
    logits = inputs if inputs.dtype == wide else inputs.to(wide)
    truth = targets if targets.dtype == wide else targets.to(wide)
    probability = logits.sigmoid()
    miss = torch.addcmul(probability, probability, truth, value=-2) + truth
    if 0 < gamma < 1:
        # At zero, such a power has no finite slope.
        miss = miss + torch.finfo(wide).tiny
    loss: Tensor = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none")
    loss = loss * miss**gamma
    if alpha >= 0:
        loss = loss * (truth * (2 * alpha - 1) + (1 - alpha))
    return loss if reduction == "none" else loss.sum() if reduction == "sum" else loss.mean()


class _FocalLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, targets: Tensor, chunks: FocalChunks) -> Tensor:
        ctx.save_for_backward(inputs, targets)
        ctx.chunks, ctx.gradient = chunks, None
        # A narrow type would lose small gradients before a loss scale could lift them.
        if chunks.reduction != "none" and inputs.dtype == chunks.wide:
            ctx.gradient = empty_like(inputs, inputs.dtype)
        return chunks.loss(inputs, targets, ctx.gradient)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (inputs, targets), chunks = ctx.saved_tensors, ctx.chunks
        # Handed over rather than copied, so a second backward pass works it out again.
        gradient, ctx.gradient = ctx.gradient, None
        differentiable = torch.is_grad_enabled()
        if differentiable or is_traced() or is_batched_gradient(upstream):
            with torch.enable_grad():
                settings = (chunks.alpha, chunks.gamma, chunks.reduction, chunks.wide)
                loss = _composed(inputs, targets, *settings).to(upstream.dtype)
            (gradient,) = torch.autograd.grad(loss, inputs, upstream, create_graph=differentiable)
        elif gradient is None:
            gradient = chunks.gradient(inputs, targets, upstream)
        elif (scale := upstream.item()) != 1:
            gradient.mul_(scale)
        return gradient, None, None
