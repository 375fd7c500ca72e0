"""LAMB (You et al., 2020): Adam's update, rescaled for each tensor to the size of that tensor."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.native.loading import library
from dlprof_jupyter.torch_compat.call_context import has_modes
from dlprof_jupyter.torch_compat.eager import is_plain_cpu, is_traced
from dlprof_jupyter.torch_compat.kernels import foreach_add_, foreach_mul, foreach_norm, fused_adam_

# Below this, a call costs more than its work, so tensors are updated many to a call.
_SMALL_ELEMENTS = 32_768
_SMALL_PER_CALL = 64
_ELEMENTS_PER_THREAD = 131_072


class _ParameterState(NamedTuple):
    weight: Tensor
    gradient: Tensor
    mean: Tensor
    square: Tensor
    step: Tensor


class Lamb(torch.optim.Optimizer):
    """With bias correction, decoupled weight decay, and no clipping."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in settings.items():
            if not value >= 0:
                raise ArgumentError(f"{name} must be zero or more, not {value!r}.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ArgumentError(f"betas must be two numbers from 0 to below 1, not {betas!r}.")
        super().__init__(params, {**settings, "betas": betas})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        # Gathered first, so that a refusal leaves every parameter as it was.
        groups = [(group, list(self._slots(group))) for group in self.param_groups]
        is_eager = not is_traced()
        for group, slots in groups:
            if is_eager and slots:
                slots = _left_by_native_code(slots, group)
            if slots:
                foreach_add_([slot.step for slot in slots], 1)
            small: dict[torch.dtype, list[_ParameterState]] = defaultdict(list)
            for slot in slots:
                if not (is_eager and _can_fuse(slot)):
                    _update_anywhere(slot, group)
                elif slot.weight.numel() < _SMALL_ELEMENTS:
                    small[slot.weight.dtype].append(slot)
                else:
                    _update_large(slot, group, self._room_for(slot.weight))
            for alike in small.values():
                for start in range(0, len(alike), _SMALL_PER_CALL):
                    _update_small(alike[start : start + _SMALL_PER_CALL], group)
        return loss

    def _slots(self, group: dict[str, Any]) -> Iterator[_ParameterState]:
        for weight in group["params"]:
            if (gradient := weight.grad) is None:
                continue
            if gradient.layout != torch.strided or weight.is_complex():
                raise ArgumentError("Lamb cannot take sparse gradients or complex parameters.")
            if not (state := self.state[weight]):
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
            yield _ParameterState(
                weight, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"]
            )

    def _room_for(self, weight: Tensor) -> Tensor:
        """One buffer serves every update: a fresh one would cost its page faults each step."""
        rooms: dict[torch.dtype, Tensor] = self.__dict__.setdefault("_rooms", {})
        if weight.dtype not in rooms or len(rooms[weight.dtype]) < weight.numel():
            rooms[weight.dtype] = weight.new_empty(weight.numel())
        return rooms[weight.dtype][: weight.numel()]


def _left_by_native_code(
    slots: list[_ParameterState], group: dict[str, Any]
) -> list[_ParameterState]:
    if not any(slot.weight.is_cpu for slot in slots) or (native := library("lamb")) is None:
        return slots
    tensors, numbers = [one for slot in slots for one in slot], (group["lr"], *group["betas"])
    settings = map(float, (*numbers, group["eps"], group["weight_decay"]))
    if has_modes() or torch.overrides.has_torch_function(tensors):
        return slots
    return [slots[place] for place in native.operators.step(tensors, *settings)]


def _can_fuse(slot: _ParameterState) -> bool:
    """The fused kernel walks through memory, so all four must lie in it alike, with no gaps."""
    weight, tensors = slot.weight, slot[:4]
    if not is_plain_cpu(weight) or weight.dtype not in (torch.float32, torch.float64):
        return False
    if any(tensor.dtype != weight.dtype or tensor.shape != weight.shape for tensor in tensors[1:]):
        return False
    return any(
        all(tensor.is_contiguous(memory_format=layout) for tensor in tensors)
        for layout in (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    )


def _add_adam_direction(slots: list[_ParameterState], group: dict[str, Any]) -> None:
    """Advances the moments in one pass. At a rate of -1, Adam adds its direction to `weight`."""
    updates, gradients, means, squares, steps = map(list, zip(*slots, strict=True))
    beta1, beta2 = group["betas"]
    fused_adam_(
        updates, gradients, means, squares, [], steps,
        lr=-1.0, beta1=beta1, beta2=beta2, eps=group["eps"],
        weight_decay=0.0, amsgrad=False, maximize=False,
    )  # fmt: skip


def _update_small(slots: list[_ParameterState], group: dict[str, Any]) -> None:
    weights = [slot.weight for slot in slots]
    updates = foreach_mul(weights, group["weight_decay"])
    _add_adam_direction(
        [_ParameterState(u, *s[1:]) for u, s in zip(updates, slots, strict=True)], group
    )
    norms = torch.stack(foreach_norm([*weights, *updates])).tolist()
    for weight, update, *pair in zip(weights, updates, norms, norms[len(slots) :], strict=False):
        weight.add_(update, alpha=_rate(group, *pair))


def _update_large(slot: _ParameterState, group: dict[str, Any], update: Tensor) -> None:
    """Both norms are taken while each chunk is still in the cache."""
    flat = [tensor.as_strided(update.shape, (1,)) for tensor in slot[:4]]
    size, tensors = _ELEMENTS_PER_THREAD * torch.get_num_threads(), [update, *flat]
    chunks = (
        zip(*(t.split(size) for t in tensors), strict=True) if len(update) > size else [tensors]
    )
    weight_square = update_square = 0.0
    for part, weight, gradient, mean, square in chunks:
        torch.mul(weight, group["weight_decay"], out=part)
        weight_square += torch.dot(weight, weight).item()
        _add_adam_direction([_ParameterState(part, gradient, mean, square, slot.step)], group)
        update_square += torch.dot(part, part).item()
    flat[0].add_(update, alpha=_rate(group, math.sqrt(weight_square), math.sqrt(update_square)))


def _rate(group: dict[str, Any], weight_norm: float, update_norm: float) -> float:
    trust = weight_norm / update_norm if weight_norm > 0 and update_norm > 0 else 1.0
    return -float(group["lr"]) * trust


def _update_anywhere(slot: _ParameterState, group: dict[str, Any]) -> None:
    """For any device, layout or floating type, without waiting for a value."""
    wide = torch.promote_types(slot.weight.dtype, torch.float32)
    weight, gradient, mean, square = (tensor.to(wide) for tensor in slot[:4])
    (beta1, beta2), step = group["betas"], slot.step.double()
    mean.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    spread = (square / (1 - beta2**step)).sqrt_().add_(group["eps"])
    update = (mean / (1 - beta1**step)).div_(spread).add_(weight, alpha=group["weight_decay"])
    weight_norm, update_norm = map(torch.linalg.vector_norm, (weight, update))
    trust = torch.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1.0)
    slot.weight.sub_(update.mul_(trust * group["lr"]))
    if wide != slot.weight.dtype:
        slot.mean.copy_(mean)
        slot.square.copy_(square)
