"""Makes a graph report the values on which an engine would quietly differ from torch.

OpenVINO gives zeros for an index out of range, where torch raises, and counts in floats. Fused
activations and maxima lose a NaN. Attention over nothing is zero only in torch. Such calls go to
the user's own code.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx

from dlprof_jupyter.optimization.engines.graph_edits import (
    arguments_of,
    insert,
    is_tensor,
    value_of,
)
from dlprof_jupyter.optimization.engines.rewrites import ATTENTION
from dlprof_jupyter.optimization.engines.vetted import (
    CASTS,
    COUNTING,
    UNDEFINED_SOMEWHERE,
    name_of,
)
from dlprof_jupyter.torch_compat.exporting import CHECKS_VALUES, TO_COPY, aten

_EXACT_IN_FLOATS = 1 << 24


def add_value_checks(
    graph: fx.Graph, fed: set[fx.Node], finite: Collection[str], guards_indices: bool
) -> None:
    """The last output is `x + y` for a count of faults `x`, which grows here.

    With `guards_indices`, a wrong index is also kept from being used.
    """
    total: Any = graph.output_node().args[0][-1]  # type: ignore[index]
    graph.output_node().prepend(total)
    done: set[Any] = set()
    for node in list(graph.nodes):
        for check in _checks(node, fed, finite):
            if check not in done:
                done.add(check)
                count = insert(total, aten.sum.default, _faults(total, *check))
                total.update_arg(0, insert(total, aten.add.Tensor, total.args[0], count))
            if guards_indices and check[0] == "within":
                fine = _is_within(node, *check[1:])
                node.replace_input_with(check[1], insert(node, aten.mul.Tensor, check[1], fine))
        if node.target in CHECKS_VALUES:
            graph.erase_node(node)


def _checks(node: fx.Node, fed: set[fx.Node], finite: Collection[str]) -> Iterator[Any]:
    args: Any = node.args
    if node.name in finite or (node in fed and _may_be_undefined(node)):
        yield "finite", node
    elif node in fed and _may_be_large(node):
        yield "small", node
    elif node.target in CHECKS_VALUES:
        yield "true", args[0]
    elif node.target is ATTENTION and (mask := arguments_of(node)["attn_mask"]) is not None:
        yield "attends", mask
    elif node.target is aten.embedding.default:
        yield "within", args[1], args[0], 0, False
    elif node.target in (aten.gather.default, aten.index_select.default):
        yield from [("within", args[2], args[0], args[1], False)] * (args[2] in fed)
    elif node.target is aten.index.Tensor:
        for axis, index in enumerate(args[1]):
            if index in fed:
                yield "within", index, args[0], axis, True


def _may_be_large(node: fx.Node) -> bool:
    if not is_tensor(node) or value_of(node).dtype not in (torch.int64, torch.int32):
        return False
    if node.op == "placeholder":
        return not all(map(_takes_any_integer, node.users))
    is_from_floats = name_of(node) in CASTS and value_of(node.args[0]).is_floating_point()
    return is_from_floats or name_of(node) in COUNTING


def _takes_any_integer(user: fx.Node) -> bool:
    is_a_flag = name_of(user) in CASTS and value_of(user).dtype == torch.bool
    return is_a_flag or name_of(user) in ("embedding", "sym_size")


def _may_be_undefined(node: fx.Node) -> bool:
    name, args = name_of(node), list[Any](node.args)
    if name not in UNDEFINED_SOMEWHERE:
        return False
    if name == "pow":
        return not (isinstance(args[1], int | float) and args[1] >= 0 and args[1] % 1 == 0)
    least = _least(args[1 if name == "div" else 0])
    return not (least >= 0 if name in ("sqrt", "log1p") else least > 0)


def _least(node: Any) -> float:
    """A bound that is right in its sign. It spares a norm's root and division their checks."""
    if not isinstance(node, fx.Node):
        return node if isinstance(node, int | float) else -math.inf
    name, args = name_of(node), list[Any](node.args)
    if name in ("abs", "exp", "square", "relu", "sigmoid", "var", "std", "linalg_vector_norm"):
        return 0
    if name == "pow":
        return 0 if isinstance(args[1], int | float) and args[1] % 2 == 0 else -math.inf
    if name in ("clamp", "clamp_min") and len(args) == 2:
        return _least(args[1])
    if name == "add" and not node.kwargs:
        return least if (least := _least(args[0]) + _least(args[1])) >= 0 else -math.inf
    if name in ("mean", "sum", "sqrt", "expand", "expand_as", "reshape", "unsqueeze"):
        return least if (least := _least(args[0])) >= 0 else -math.inf
    return -math.inf


def _faults(at: fx.Node, check: str, node: fx.Node, *range_: Any) -> fx.Node:
    if check == "finite":
        total = insert(at, aten.abs.default, insert(at, aten.sum.default, node))
        fine = insert(at, aten.lt.Scalar, total, math.inf)
    elif check == "small":
        floats = insert(at, aten.abs.default, insert(at, TO_COPY, node, dtype=torch.float32))
        fine = insert(at, aten.lt.Scalar, floats, _EXACT_IN_FLOATS)
    elif check == "attends":
        is_flags = value_of(node).dtype == torch.bool
        floats = insert(at, TO_COPY, node, dtype=torch.float32)
        largest = insert(at, aten.amax.default, floats, [-1])
        fine = insert(at, aten.gt.Scalar, largest, 0.0 if is_flags else -math.inf)
    else:
        fine = _is_within(at, node, *range_) if check == "within" else node
    return insert(at, TO_COPY, insert(at, aten.logical_not.default, fine), dtype=torch.float32)


def _is_within(
    at: fx.Node, index: fx.Node, table: fx.Node, axis: int, may_be_negative: bool
) -> fx.Node:
    size: Any = value_of(table).shape[axis]
    size = size if isinstance(size, int) else insert(at, aten.sym_size.int, table, axis)
    lifted = insert(at, aten.add.Tensor, index, size) if may_be_negative else index
    below = insert(at, aten.lt.Scalar, index, size)
    return insert(at, aten.logical_and.default, below, insert(at, aten.ge.Scalar, lifted, 0))
