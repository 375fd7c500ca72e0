"""The stand-in for a linear layer: through oneDNN instead of MKL, pre-packed, or in int8."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from dlprof_jupyter.optimization.derived import Derived
from dlprof_jupyter.optimization.subject import StandIn, is_plain_float, needs_gradient


class Linear(StandIn):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.in_onednn = self.packs = self.quantizes = False
        self._prepared: Derived[Any] = Derived()

    @staticmethod
    def suits(module: nn.Module) -> bool:
        is_linear = type(module).forward is nn.Linear.forward or _is_transposed(module)
        is_free = isinstance(vars(module).get("forward"), Linear | None)
        return is_linear and is_free and isinstance(module._parameters.get("weight"), nn.Parameter)

    def __call__(self, inputs: Tensor) -> Any:
        weight, bias = self.module.weight, self.module.bias
        if not is_plain_float(inputs) or inputs.dim() < 2:
            return self.__wrapped__(inputs)
        sources = [weight] if bias is None else [weight, bias]
        weight = weight.T if _is_transposed(self.module) else weight
        if not needs_gradient(inputs, *sources) and not torch.compiler.is_compiling():
            if self.quantizes:
                packed = self._prepared.get(sources, lambda: _quantized(weight, bias), "int8")
                # Seven bits for the inputs: without VNNI, the sums of eight would overflow.
                return torch.ops.quantized.linear_dynamic(inputs, packed, True)
            if self.packs:
                rows = inputs.numel() // inputs.shape[-1]
                pack = torch.ops.mkldnn._reorder_linear_weight
                packed = self._prepared.get(sources, lambda: pack(weight.contiguous(), rows))
                return _product(inputs, packed, bias)
        if self.in_onednn:
            return _InOnednn.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
        return self.__wrapped__(inputs)


def _is_transposed(module: nn.Module) -> bool:
    """Hugging Face's GPT-2 family stores the weights of its linear layers the other way round."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")  # type: ignore[no-any-return]


def _quantized(weight: Tensor, bias: Tensor | None) -> Any:
    scales = (weight.abs().amax(1) / 127).clamp_min(1e-12).double()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        zeros = torch.zeros(len(weight), dtype=torch.int64)
        narrow = torch.quantize_per_channel(weight.contiguous(), scales, zeros, 0, torch.qint8)
        return torch.ops.quantized.linear_prepack(narrow, bias)


class _InOnednn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        # A view of the product, which is what comes back for three axes, could not be overwritten.
        return _product(inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        product = nn.functional.linear if torch.is_grad_enabled() else _product
        rows, given = (one.reshape(-1, one.shape[-1]) for one in (upstream, inputs))
        of_weight = None
        if wanted[1]:
            is_as_stored = weight.is_contiguous()
            of_weight = product(rows.T, given.T) if is_as_stored else product(given.T, rows.T).T
        of_inputs = product(upstream, weight.T) if wanted[0] else None
        return of_inputs, of_weight, rows.sum(0) if wanted[2] else None
