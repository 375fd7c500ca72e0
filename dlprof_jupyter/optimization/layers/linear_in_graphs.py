"""Keeps the remedies of linear layers at work in a compiled graph, as operators of their own."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from dlprof_jupyter.optimization.changes import handler_of
from dlprof_jupyter.optimization.layers.guards import computes_in_float, is_plain_float
from dlprof_jupyter.optimization.layers.linear import Linear, linear_gradients
from dlprof_jupyter.torch_compat import onednn
from dlprof_jupyter.torch_compat.write_watch import address_of

_layers = WeakValueDictionary[int, nn.Module]()
"""By the address of their weights, which is all that an operator is given."""


def keep_linear_remedies(model: nn.Module, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """For a graph from Dynamo, whose inputs include the weights."""
    handlers = (handler_of(one, Linear) for one in model.modules())
    by_weight = {id(one.module.weight): one for one in handlers if one}
    # All of them, since this graph may also serve a block with other weights.
    layers = (one.module for one in by_weight.values() if is_plain_float(one.module.weight))
    _layers.update({address_of(one.weight): one for one in layers})
    given = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=False))
    for node in list(graph.graph.nodes):
        if node.target is functional.linear and len(node.args) == 3:
            rows, weight, bias = node.args
        elif node.target is torch.addmm and len(node.args) == 3:
            bias, rows, weight = node.args
        else:
            continue
        handler, result = by_weight.get(id(given.get(weight))), node.meta.get("example_value")
        if not handler or node.kwargs or result.dtype != torch.float32 or result.ndim < 2:
            continue
        if not is_plain_float(given[weight]) or (bias and bias.meta["example_value"].ndim != 1):
            continue
        if result.requires_grad and "onednn_linear" not in handler.options:
            continue
        with graph.graph.inserting_before(node):
            if node.target is torch.addmm:
                weight = graph.graph.call_method("t", (weight,))
        operator = "linear_in_onednn" if result.requires_grad else "linear_of_layer"
        node.target, node.args = getattr(torch.ops.dlprof, operator).default, (rows, weight, bias)
    graph.recompile()


@torch.library.custom_op("dlprof::linear_of_layer", mutates_args=())
def _linear_of_layer(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    def usual(rows: Tensor) -> Tensor:
        return functional.linear(rows, weight, bias)

    layer = _layers.get(address_of(weight))
    handler = handler_of(layer, Linear) if layer is not None else None
    # The weight may have been used outside its layer, or replaced since.
    if handler is None or not handler.computes_with(weight, bias):
        return usual(rows).contiguous()
    with torch.no_grad():
        product: Tensor = handler.run(usual, rows)
    return product.contiguous()


@torch.library.custom_op("dlprof::linear_in_onednn", mutates_args=())
def _linear_in_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Any = onednn.linear if computes_in_float() and rows.numel() else functional.linear
    return product(rows, weight, bias).contiguous()  # type: ignore[no-any-return]


def _shaped(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], weight.shape[0]))


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    (rows, weight), product = ctx.saved_tensors, partial(_linear_in_onednn, bias=None)
    is_as_stored = weight.is_contiguous()
    return linear_gradients(product, upstream, rows, weight, ctx.needs_input_grad, is_as_stored)


_linear_of_layer.register_fake(_shaped)
_linear_in_onednn.register_fake(_shaped)
_linear_in_onednn.register_autograd(_backward, setup_context=_keep)
