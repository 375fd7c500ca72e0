"""The graphs that Dynamo hands to a backend, and AOT autograd. Importing this imports Dynamo."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis as RestartAnalysis
from torch._functorch import config
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._subclasses import FakeTensor as FakeTensor
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols

Compiler = Callable[[str, fx.GraphModule, int | None], Any]
"""Takes "forward" or "backward", that graph, and how many of the forward graph's outputs are the
user's (None if unknown). What it returns is called with one list of inputs."""


def real_forward(module: fx.GraphModule) -> Callable[..., Any]:
    # Until then, `forward` is a stand-in that goes through `Module.__call__` every time.
    _LazyGraphModule.force_recompile(module)
    return module.forward


def constant_of(module: fx.GraphModule, node: fx.Node) -> Any:
    """What a `get_attr` node stands for."""
    return fx.graph_module._get_attr(module, str(node.target))


def takes_subgraphs(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def symbols_in(value: Any) -> set[Any]:
    return set(free_symbols(value)) if hasattr(value, "node") else set()


@dataclass
class Traced:
    call: Any = None
    """With AOT autograd's wrappers."""
    forward: fx.GraphModule | None = None
    backward: fx.GraphModule | None = None
    writes_inputs: bool = False
    has_gradient: list[bool] | None = None
    """For each output, if the graphs need no wrappers: the forward one takes Dynamo's inputs and
    gives its outputs, and then what the backward one takes before the outputs' gradients."""


def with_backward(module: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Traced:
    """Traces the backward pass too, and gives both graphs to `compiler`."""
    traced = Traced()

    def partitioned(*arguments: Any, **options: Any) -> Any:
        forward, backward = default_partition(*arguments, **options)
        traced.backward = fx.GraphModule(backward, copy.deepcopy(backward.graph))
        return forward, backward

    def compiled(direction: str, graph: fx.GraphModule, _: object) -> Any:
        # Torch reads its own setting again in backward, and takes only an empty list for "none".
        results = None
        if (context := TracingContext.try_get()) and (facts := context.fw_metadata):
            facts.bw_donated_idxs, results = [], facts.num_forward
            if direction == "forward":
                traced.forward, traced.has_gradient = graph, _if_plain(facts, graph, traced, inputs)
                traced.writes_inputs = any(one.mutates_data for one in facts.input_info)
        run = compiler(direction, graph, results)
        run._boxed_call = True
        return run

    backend = aot_autograd(
        fw_compiler=partial(compiled, "forward"),
        bw_compiler=partial(compiled, "backward"),
        partition_fn=partitioned,
        keep_inference_input_mutations=True,
    )
    # Donated buffers would forbid `retain_graph=True`, and nothing here reuses them.
    with config.patch(donated_buffer=False):
        traced.call = backend(module, list(inputs))
    return traced


def _if_plain(
    facts: Any, forward: fx.GraphModule, traced: Traced, inputs: Sequence[Any]
) -> list[bool] | None:
    outputs = facts.output_info
    if (
        len(forward.graph.find_nodes(op="placeholder")) != len(inputs)
        or facts.num_forward != len(outputs)
        or facts.num_mutated_inp_runtime_indices
        or facts.grad_enabled_mutation is not None
        or any(one.output_type.name not in ("non_alias", "unsafe_view_alias") for one in outputs)
        or not all(issubclass(one.raw_type, torch.Tensor) for one in outputs)
    ):
        return None
    has_gradient = [one.requires_grad for one in outputs]
    if traced.backward is None:
        return has_gradient
    results: Any = forward.graph.output_node().args[0]
    taken = traced.backward.graph.find_nodes(op="placeholder")
    saved, names = [one.name for one in results[len(outputs) :]], [one.name for one in taken]
    fits = names[: len(saved)] == saved and len(names) == len(saved) + sum(has_gradient)
    values = [*inputs, *(one.meta.get("val") for one in taken)]
    is_static = all(isinstance(one, torch.Tensor) and not free_symbols(one) for one in values)
    return has_gradient if fits and is_static else None
