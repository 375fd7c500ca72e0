"""Decides whether a graph from Dynamo can be scheduled, and as which graphs."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from dlprof_jupyter.native.loading import obstacle
from dlprof_jupyter.scheduler import unused_outputs
from dlprof_jupyter.scheduler.direct_call import direct_call
from dlprof_jupyter.scheduler.effects import operator_nodes
from dlprof_jupyter.torch_compat.graphs import (
    FakeTensor,
    RestartAnalysis,
    Traced,
    takes_subgraphs,
    with_backward,
)
from dlprof_jupyter.torch_compat.trees import tensors_in, tree_leaves

RunPass = Callable[[str, fx.GraphModule, list[Any]], Any]
"""Runs the "forward" or "backward" graph on a list of inputs, which it may empty."""

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor)


@dataclass(frozen=True)
class Lowered:
    call: Callable[..., Any] | None
    """Takes the inputs of Dynamo's graph. None if that cannot be scheduled."""
    note: str = ""


def lower(module: fx.GraphModule, inputs: Sequence[Any], run_pass: RunPass) -> Lowered:
    nodes = operator_nodes(module)
    tensors = tensors_in([node.meta.get("example_value") for node in module.graph.nodes])
    if any(t.device.type != "cpu" or type(t) not in _PLAIN_TENSORS for t in tensors):
        return Lowered(None, "It has tensors that are not plain CPU tensors.")
    if any(map(_holds_other_code, nodes)):
        return Lowered(None, "It has a checkpoint, control flow or a custom autograd function.")

    needs_aot = any(map(_changes_modes, nodes)) or any(t.grad_fn is not None for t in tensors)

    def in_python(why: str) -> Lowered:
        return Lowered(lambda *given: run_pass("forward", module, list(given)), why)

    # Inference goes through AOT autograd only for the ATen operators that native code needs.
    if not needs_aot and (why := obstacle("executor")):
        return in_python(why)
    try:
        traced = with_backward(module, inputs, partial(_compiler, run_pass))
    except RestartAnalysis:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        why = f"AOT autograd cannot trace it: {type(error).__name__}: {cause}"
        return Lowered(None, why) if needs_aot else in_python(why)
    if not needs_aot and traced.writes_inputs:
        # AOT autograd moves such writes to the end, which is wrong if inputs come to overlap.
        return in_python("the graph writes to its inputs or to the model")
    return Lowered(_call_of(traced, run_pass))


def _compiler(run_pass: RunPass, direction: str, graph: fx.GraphModule, results: int | None) -> Any:
    _drop_idle_views(graph, results if direction == "forward" else 0)
    run = partial(run_pass, direction, graph)
    return unused_outputs.pruning(run, graph) if direction == "backward" else run


def _call_of(traced: Traced, run_pass: RunPass) -> Callable[..., Any]:
    if traced.forward is None or traced.has_gradient is None:
        return unused_outputs.watching(traced.call)
    forward = partial(run_pass, "forward", traced.forward)
    if (graph := traced.backward) is None:
        return lambda *given: forward(list(given))
    _drop_idle_views(graph, 0)
    return direct_call(forward, partial(run_pass, "backward", graph), graph, traced.has_gradient)


def _drop_idle_views(module: fx.GraphModule, results: int | None) -> None:
    """Tracing autograd leaves many detaches and double transposes, each a call from Python.

    Autograd tells the first `results` outputs (None for all) apart by identity, so they stay, and
    no tensor that is saved for backward may turn into one of them.
    """
    aten = torch.ops.aten
    kept = set(tree_leaves(module.graph.output_node().args[0])[:results])
    for node in operator_nodes(module):
        source: Any = node.args[0] if node.args else None
        if node.target is aten.t.default and source.target is aten.t.default:
            source = source.args[0]
        elif node.target is not aten.detach.default:
            continue
        stays = node in kept or source in kept or source.op == "placeholder"
        for user in list(node.users):
            if user.op != "output" or not stays:
                user.replace_input_with(node, source)
    for node in reversed(operator_nodes(module)):
        if node.target in (aten.t.default, aten.detach.default) and not node.users:
            module.graph.erase_node(node)
    module.recompile()


def _holds_other_code(node: fx.Node) -> bool:
    return node.op == "call_module" or takes_subgraphs(node.target)


def _changes_modes(node: fx.Node) -> bool:
    """Calls such as entering autocast or `no_grad` give no value, and act on their own thread."""
    return node.meta.get("example_value") is None and node.target is not operator.setitem
