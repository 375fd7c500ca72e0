"""Keeps a gradient None, as eager does, where only an output that the loss ignores leads to it.

AOT autograd fills in zeros for such an output. An optimizer would then decay weights that eager
leaves alone, and only on the steps that run under a plan.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from dlprof_jupyter.torch_compat.autograd import base_of, running_node
from dlprof_jupyter.torch_compat.trees import tree_leaves

_ARRIVED = "dlprof gradients"


def watching(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the backward node note the gradients that really arrive."""

    def call(*inputs: Any) -> Any:
        outputs = forward(*inputs)
        tensors = [one for one in outputs if isinstance(one, torch.Tensor)]
        for node in {base_of(one).grad_fn for one in tensors}:
            if node is not None and node.name() == "CompiledFunctionBackward":
                node.register_prehook(_note)
        return outputs

    return call


class Tangents:
    """The incoming gradients of a backward graph, as AOT autograd calls them."""

    def __init__(self, module: fx.GraphModule) -> None:
        inputs = module.graph.find_nodes(op="placeholder")
        self.places = {node: place for place, node in enumerate(inputs) if "tangents" in node.name}
        sources = {node: {place} for node, place in self.places.items()}
        for node in module.graph.nodes:
            sources.setdefault(node, set()).update(*(sources[one] for one in node.all_input_nodes))
        self._fed_by = [sources.get(one) for one in tree_leaves(module.graph.output_node().args[0])]

    def pruned(self, gradients: Sequence[Any], absent: set[int]) -> list[Any]:
        pairs = zip(gradients, self._fed_by, strict=True)
        return [None if places and places <= absent else gradient for gradient, places in pairs]


def pruning(backward: Callable[[list[Any]], Any], module: fx.GraphModule) -> Any:
    tangents = Tangents(module)

    def call(given: list[Any]) -> Any:
        node = running_node()
        arrived = node.metadata.pop(_ARRIVED, None) if node else None
        # Zeros that really arrived could not be told from those that were filled in.
        if arrived is None or len(arrived) >= len(tangents.places) or any(map(_is_zero, arrived)):
            return backward(given)
        absent = {place for place in tangents.places.values() if _is_zero(given[place])}
        return tangents.pruned(backward(given), absent)

    return call


def _note(gradients: Sequence[torch.Tensor | None]) -> None:
    running_node().metadata[_ARRIVED] = [one for one in gradients if one is not None]


def _is_zero(gradient: torch.Tensor) -> bool:
    return not gradient.any()
