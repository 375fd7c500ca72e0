"""Focal loss and its gradient, a cache-sized chunk at a time, in four reused buffers.

With p = sigmoid(x), s = 1 - 2t, the miss m = t + ps, the cross-entropy c = (1 - t)x - log p and
the class weight a:

    loss     = a m^(gamma - 1) * m c
    gradient = a m^(gamma - 1) * (m (p - t) + gamma c s p (1 - p))
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dlprof_jupyter.nn.huge_pages import empty_like

# torch gives a thread no fewer than 32,768 elements. Seven such arrays should fit its L2 cache.
_ELEMENTS_PER_THREAD = 40_960
_sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input

Buffers = tuple[Tensor, ...]


@dataclass(slots=True)
class FocalChunks:
    alpha: float
    gamma: float
    reduction: str
    wide: torch.dtype
    """The type to calculate in."""
    result_type: torch.dtype

    def loss(self, inputs: Tensor, targets: Tensor, gradient: Tensor | None = None) -> Tensor:
        """Also fills `gradient`, which is contiguous and wide, with that of the reduced loss."""
        scale = 1 / inputs.numel() if self.reduction == "mean" else 1.0
        each = self.reduction == "none"
        output = empty_like(inputs, self.result_type) if each else gradient
        total = 0.0
        for x, t, buffers, rest in self._chunks(inputs, targets, output):
            for careful in (False, True):
                slope = rest[0] if rest and not each else None
                weight, entropy = self._factors(x, t, buffers, scale, slope, careful)
                part = torch.dot(weight, entropy).item()
                if math.isfinite(part):
                    break
            total += part
            if each:
                torch.mul(weight, entropy, out=rest[0])
        if each and output is not None:
            return output
        return torch.scalar_tensor(total, dtype=torch.float64, device="cpu").to(self.result_type)

    def gradient(self, inputs: Tensor, targets: Tensor, upstream: Tensor) -> Tensor:
        each = self.reduction == "none"
        count = inputs.numel() if self.reduction == "mean" else 1
        scale = 1.0 if each else upstream.item() / count
        gradient = empty_like(inputs, inputs.dtype)
        for x, t, buffers, rest in self._chunks(
            inputs, targets, gradient, upstream if each else None
        ):
            slope = rest[0] if inputs.dtype == self.wide else torch.empty_like(x)
            _, entropy = self._factors(x, t, buffers, scale, slope, careful=False)
            if not math.isfinite(entropy.sum().item()):
                self._factors(x, t, buffers, scale, slope, careful=True)
            if each:
                torch.mul(slope, rest[1], out=rest[0])
            elif slope is not rest[0]:
                rest[0].copy_(slope)
        return gradient

    def _chunks(
        self, inputs: Tensor, targets: Tensor, *others: Tensor | None
    ) -> Iterator[tuple[Tensor, Tensor, Buffers, list[Tensor]]]:
        tensors = [inputs, targets, *(other for other in others if other is not None)]
        buffers: Buffers = ()
        for x, t, *rest in _flat_pieces(tensors, _ELEMENTS_PER_THREAD * torch.get_num_threads()):
            x = x if x.dtype == self.wide else x.to(self.wide)
            t = t if t.dtype == self.wide else t.to(self.wide)
            if not buffers or buffers[0].shape != x.shape:
                buffers = tuple(torch.empty_like(x) for _ in range(4))
            yield x, t, buffers, rest

    def _factors(
        self,
        x: Tensor,
        t: Tensor,
        buffers: Buffers,
        scale: float,
        slope: Tensor | None,
        careful: bool,
    ) -> tuple[Tensor, Tensor]:
        """Two buffers whose product is the scaled loss. `slope` is filled with its gradient.

        The logarithm of p is much cheaper than logsigmoid, but infinite once p has underflowed.
        The caller sees that in the result, and asks again for a `careful` one.
        """
        (p, entropy, sign, miss), gamma = buffers, self.gamma
        torch.sigmoid(x, out=p)
        log_p = functional.logsigmoid(x) if careful else torch.log(p, out=miss)
        torch.addcmul(x, x, t, value=-1, out=entropy).sub_(log_p)
        if slope is not None:
            torch.sub(p, t, out=slope)
        if gamma:
            torch.add(1, t, alpha=-2, out=sign)
            torch.addcmul(t, p, sign, out=miss)
            if slope is not None:
                _sigmoid_backward(sign, p, grad_input=sign)
                slope.mul_(miss).addcmul_(sign, entropy, value=gamma)

        negative, rise = (1 - self.alpha, 2 * self.alpha - 1) if self.alpha >= 0 else (1, 0)
        weight = torch.add(scale * negative, t, alpha=scale * rise, out=p)
        if gamma == 2:
            weight.mul_(miss)
        elif gamma > 1:
            weight.mul_(torch.pow(miss, gamma - 1, out=sign))
        elif 0 < gamma < 1:
            # Divided out of the power, a miss of zero would make it infinite.
            tiny = math.sqrt(torch.finfo(self.wide).tiny)
            weight.mul_(torch.add(miss, tiny, out=sign).pow_(gamma - 1))
        if slope is not None:
            slope.mul_(weight)
        return weight.mul_(miss) if gamma else weight, entropy


def _flat_pieces(tensors: list[Tensor], most: int) -> Iterator[tuple[Tensor, ...]]:
    """Matching pieces of tensors of one shape: views of those that are contiguous, else copies."""
    first = tensors[0]
    if first.numel() <= most:
        yield tuple(tensor.reshape(-1) for tensor in tensors)
    elif all(tensor.is_contiguous() for tensor in tensors):
        yield from zip(*(tensor.view(-1).split(most) for tensor in tensors), strict=True)
    else:
        rows = most // first[0].numel()
        parts = (tensor.split(rows) if rows else tensor.unbind() for tensor in tensors)
        for piece in zip(*parts, strict=True):
            yield from _flat_pieces(list(piece), most)
