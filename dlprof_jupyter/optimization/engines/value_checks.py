"""Makes a graph report the inputs on which an engine would quietly differ from torch.

OpenVINO gives zeros for an index out of range, where torch raises. Fused activations turn NaN into
zero, and attention over nothing is zero only in torch. Such calls go to the user's own code.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx

from dlprof_jupyter.optimization.engines.graph_edits import arguments_of, insert, value_of
from dlprof_jupyter.optimization.engines.rewrites import ATTENTION
from dlprof_jupyter.torch_compat.exporting import CHECKS_VALUES, TO_COPY, aten


def add_value_checks(graph: fx.Graph, inputs: Collection[str], finite: Collection[str]) -> None:
    """The last output is `x + y` for a count of faults `x`, which grows here."""
    total: Any = graph.output_node().args[0][-1]  # type: ignore[index]
    graph.output_node().prepend(total)
    from_inputs: set[fx.Node] = set()
    done: set[Any] = set()
    for node in list(graph.nodes):
        is_fed = node.name in inputs or not from_inputs.isdisjoint(node.all_input_nodes)
        if is_fed and node.target is not aten.sym_size.int:
            from_inputs.add(node)
        for check in _checks(node, from_inputs, finite):
            if check not in done:
                done.add(check)
                count = insert(total, aten.sum.default, _faults(total, *check))
                total.update_arg(0, insert(total, aten.add.Tensor, total.args[0], count))
        if node.target in CHECKS_VALUES:
            graph.erase_node(node)


def _checks(node: fx.Node, from_inputs: set[fx.Node], finite: Collection[str]) -> Iterator[Any]:
    args: Any = node.args
    if node.name in finite:
        yield "finite", node
    elif node.target in CHECKS_VALUES:
        yield "true", args[0]
    elif node.target is ATTENTION and (mask := arguments_of(node)["attn_mask"]) is not None:
        yield "attends", mask
    elif node.target is aten.embedding.default:
        yield "within", args[1], args[0], 0, False
    elif node.target in (aten.gather.default, aten.index_select.default):
        yield from [("within", args[2], args[0], args[1], False)] * (args[2] in from_inputs)
    elif node.target is aten.index.Tensor:
        for axis, index in enumerate(args[1]):
            if index in from_inputs:
                yield "within", index, args[0], axis, True


def _faults(at: fx.Node, check: str, node: fx.Node, *range_: Any) -> fx.Node:
    if check == "finite":
        total = insert(at, aten.abs.default, insert(at, aten.sum.default, node))
        fine = insert(at, aten.lt.Scalar, total, math.inf)
    elif check == "attends":
        is_flags = value_of(node).dtype == torch.bool
        floats = insert(at, TO_COPY, node, dtype=torch.float32)
        largest = insert(at, aten.amax.default, floats, [-1])
        fine = insert(at, aten.gt.Scalar, largest, 0.0 if is_flags else -math.inf)
    elif check == "within":
        table, axis, may_be_negative = range_
        size: Any = value_of(table).shape[axis]
        size = size if isinstance(size, int) else insert(at, aten.sym_size.int, table, axis)
        lifted = insert(at, aten.add.Tensor, node, size) if may_be_negative else node
        below = insert(at, aten.lt.Scalar, node, size)
        fine = insert(at, aten.logical_and.default, below, insert(at, aten.ge.Scalar, lifted, 0))
    else:
        fine = node
    return insert(at, TO_COPY, insert(at, aten.logical_not.default, fine), dtype=torch.float32)
