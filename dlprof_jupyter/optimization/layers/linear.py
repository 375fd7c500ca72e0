"""The handler of a linear layer: through oneDNN, pre-packed, in blocks, or in int8."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from dlprof_jupyter.optimization.changes import Call, Handler
from dlprof_jupyter.optimization.layers.derived import Derived
from dlprof_jupyter.optimization.layers.guards import (
    computes_in_float,
    is_dense_float,
    is_plain_call,
    is_plain_float,
    needs_gradient,
)
from dlprof_jupyter.torch_compat import onednn
from dlprof_jupyter.torch_compat.eager import is_batched_gradient
from dlprof_jupyter.torch_compat.module_calls import own_parameter
from dlprof_jupyter.torch_compat.write_watch import address_of

_FORWARD = nn.Linear.forward
# Below this, the call costs more than the arithmetic that it saves.
_FEWEST_WEIGHTS = 64 * 64
FEW_ROWS = 256
"""Beyond this, transposing the result of `_in_blocks` costs what it gains."""


class Linear(Handler):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._prepared: Derived[Any] = Derived()
        self._kind, self._forward = type(module), type(module).forward
        self._is_transposed = _is_transposed(module)

    @staticmethod
    def suits(module: nn.Module) -> bool:
        is_linear = type(module).forward is _FORWARD or _is_transposed(module)
        return is_linear and type(own_parameter(module, "weight")) is nn.Parameter

    @staticmethod
    def is_large(module: nn.Module) -> bool:
        weight = own_parameter(module, "weight") if Linear.suits(module) else None
        return is_plain_float(weight) and weight is not None and weight.numel() >= _FEWEST_WEIGHTS

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        module, options = self.module, self.options
        if not (type(module) is self._kind and is_plain_call(module, args, kwargs)):
            return proceed(*args, **kwargs)
        (inputs,), weight = args, own_parameter(module, "weight")
        bias: Any = module.bias
        is_float = is_plain_float(inputs) and (bias is None or is_plain_float(bias))
        is_as_it_was = type(weight) is nn.Parameter and self._kind.forward is self._forward
        if weight is None or not (is_as_it_was and is_float and is_dense_float(weight)):
            return proceed(inputs)
        matrix, shape = weight.T if self._is_transposed else weight, inputs.shape
        if len(shape) < 2 or shape[-1] != matrix.shape[1] or not computes_in_float():
            return proceed(inputs)
        if not needs_gradient(inputs, weight, bias):
            rows = inputs.numel() // shape[-1]
            if "int8" in options and (product := _in_int8(inputs, self.quantized())) is not None:
                return product if bias is None else product.add_(bias)
            if "split_linear" in options and rows <= FEW_ROWS:
                product = _in_blocks(inputs, matrix, rows).resize_(*shape[:-1], len(matrix))
                return product if bias is None else product.add_(bias)
            if "prepack" in options:
                packed = self._prepared.get([weight], lambda: onednn.packed_matrix(matrix, rows))
                return onednn.linear(inputs, packed, bias)
        if "onednn_linear" in options:
            return _InOnednn.apply(inputs, matrix, bias)  # type: ignore[no-untyped-call]
        return proceed(inputs)

    def computes_with(self, matrix: Tensor, bias: Tensor | None) -> bool:
        """Whether these are the layer's own, as `functional.linear` would take them."""

        def place(tensor: Any) -> Any:
            return tensor is not None and (address_of(tensor), tensor.shape, tensor.stride())

        own = self.module.weight.T if self._is_transposed else self.module.weight
        return bool(place(own) == place(matrix) and place(self.module.bias) == place(bias))

    def quantized(self) -> Any:
        weight: Any = self.module.weight
        matrix = weight.T if self._is_transposed else weight
        return self._prepared.get([weight], lambda: _quantized(matrix), "int8")


def _is_transposed(module: nn.Module) -> bool:
    """Hugging Face's GPT-2 family stores the weights of its linear layers the other way round."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def _in_blocks(inputs: Tensor, weight: Tensor, rows: int) -> Tensor:
    """MKL may run a thin product on one thread, but it shares out a batch of products.

    Decoding comes here hundreds of times for each token, so every operator counts.
    """
    (outputs, width), (down, across) = weight.shape, weight.stride()
    blocks = min(torch.get_num_threads(), outputs)
    each, left_over = divmod(outputs, blocks)
    inputs = inputs.contiguous()
    parts = weight.as_strided((blocks, each, width), (each * down, down, across))
    columns = inputs.as_strided((blocks, width, rows), (0, 1, width))
    product = torch.bmm(parts, columns)
    if left_over:
        product = torch.cat((product.view(-1, rows), weight[-left_over:] @ columns[0]))
    return product if rows == 1 else product.view(outputs, rows).T.contiguous()


def _in_int8(inputs: Tensor, packed: Any) -> Tensor | None:
    """None for inputs that are not finite.

    torch gives all rows one scale, so a token with large values would blur all the others.
    """
    scales = inputs.abs().amax(-1, keepdim=True).clamp_min_(1e-30)
    if not math.isfinite(scales.sum()):
        return None
    # Seven bits for the inputs: without VNNI, the sums of eight would overflow.
    product: Tensor = torch.ops.quantized.linear_dynamic(inputs / scales, packed, True)
    return product.contiguous().mul_(scales)


def _quantized(weight: Tensor) -> Any:
    scales = (weight.abs().amax(1) / 127).clamp_min(1e-12).double()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        zeros = torch.zeros(len(weight), dtype=torch.int64)
        narrow = torch.quantize_per_channel(weight.contiguous(), scales, zeros, 0, torch.qint8)
        return torch.ops.quantized.linear_prepack(narrow, None)


class _InOnednn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Like torch, so that nothing more is kept, or must not be overwritten.
        wanted = ctx.needs_input_grad
        ctx.save_for_backward(inputs if wanted[1] else None, weight if wanted[0] else None)
        ctx.is_as_stored = weight.is_contiguous()
        # A view of the product, which is what comes back for three axes, could not be overwritten.
        return onednn.linear(inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        is_ordinary = (
            not (torch.is_grad_enabled() or is_batched_gradient(upstream)) and computes_in_float()
        )
        product: Any = onednn.linear if is_ordinary else nn.functional.linear
        return linear_gradients(product, upstream, inputs, weight, wanted, ctx.is_as_stored)


def linear_gradients(
    product: Call, upstream: Tensor, inputs: Any, weight: Any, wanted: Any, is_as_stored: bool
) -> tuple[Tensor | None, ...]:
    """Of the inputs, the weight and the bias. `product` multiplies as a linear layer does."""
    rows, of_weight = upstream.reshape(-1, upstream.shape[-1]), None
    if wanted[1]:
        given = inputs.reshape(-1, inputs.shape[-1])
        of_weight = product(rows.T, given.T) if is_as_stored else product(given.T, rows.T).T
    of_inputs = product(upstream, weight.T) if wanted[0] else None
    return of_inputs, of_weight, rows.sum(0) if wanted[2] else None
