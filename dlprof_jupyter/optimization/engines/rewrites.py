"""Changes to an exported graph that give the same results with less work."""

import sys
from typing import Any

import torch
from torch import fx

from dlprof_jupyter.optimization.engines.graph_edits import (
    are_equal,
    arguments_of,
    insert,
    is_call,
    is_tensor,
    recompute,
    replace,
    value_of,
)
from dlprof_jupyter.torch_compat.exporting import (
    CHECKS_SIZES,
    ONLY_CHECKS_TYPES,
    TO_COPY,
    VIEWS,
    aten,
    changes_its_arguments,
    is_known,
)

ATTENTION = aten.scaled_dot_product_attention.default
_SLICE, _RESHAPE = aten.slice.Tensor, aten.reshape.default
_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.type_as.default, TO_COPY)
_PRODUCTS = (
    ATTENTION,
    aten.linear.default,
    aten.addmm.default,
    aten.conv1d.default,
    aten.conv2d.default,
)
_SYNONYMS = {
    aten.__and__.Tensor: aten.bitwise_and.Tensor,
    aten.__or__.Tensor: aten.bitwise_or.Tensor,
}
_KEEP_VALUES = (
    _RESHAPE,
    *_CASTS,
    *(_SLICE, aten.expand.default, aten.alias.default, aten.detach.default),
    *(aten.contiguous.default, aten.clone.default),
)


def drop_idle_operators(graph: fx.Graph) -> None:
    """Casts to the same type, slices of everything and the like, which hide engines' patterns."""
    # Otherwise a copy may be what is overwritten.
    is_functional = not any(map(changes_its_arguments, graph.nodes))
    for node in list(graph.nodes):
        if is_functional and node.target in VIEWS:
            # A copy that is dropped here may be what made the view possible.
            node.target = _RESHAPE
        node.target = _SYNONYMS.get(node.target, node.target)
        if node.target is ONLY_CHECKS_TYPES or node.target in CHECKS_SIZES:
            graph.erase_node(node)
        elif not is_functional or any(user.op == "output" for user in node.users):
            continue
        elif _changes_nothing(node):
            replace(node, node.args[0])
        elif node.target in _CASTS:
            replace(node, insert(node, TO_COPY, node.args[0], dtype=value_of(node).dtype))
    graph.eliminate_dead_code()


def _changes_nothing(node: fx.Node) -> bool:
    if node.target is aten.dropout.default:
        return not node.args[2]
    if node.target not in _KEEP_VALUES:
        return False
    before, after = value_of(node.args[0]), value_of(node)
    return before.dtype == after.dtype and are_equal(before.shape, after.shape)


def share_keys_between_heads(graph: fx.Graph) -> None:
    """In decoding, heads that share keys become rows of one head, so the cache is not repeated."""
    for node in graph.find_nodes(op="call_function", target=ATTENTION):
        given = arguments_of(node)
        query, mask = given["query"], given["attn_mask"]
        keys, values = _before_repeating(given["key"]), _before_repeating(given["value"])
        shapes = [value_of(one).shape for one in (query, keys, values)]
        if given["is_causal"] or any(len(shape) != 4 for shape in shapes):
            continue
        (_, heads, rows, width), shared = shapes[0], shapes[1][1]
        has_own_masks = mask is not None and not are_equal(value_of(mask).shape[-3:-1], (1, 1))
        is_fixed = all(isinstance(size, int) for size in (heads, rows, width, shared))
        if not is_fixed or rows != 1 or shared == heads or shapes[2][1] != shared or has_own_masks:
            continue
        grouped = insert(node, _RESHAPE, query, [-1, shared, heads // shared, width])
        found = insert(node, ATTENTION, grouped, keys, values, mask, scale=given["scale"])
        replace(node, insert(node, _RESHAPE, found, [-1, heads, 1, shapes[2][3]]))
    graph.eliminate_dead_code()


def _before_repeating(node: Any) -> Any:
    """Sees through `x[:, :, None].expand(...).reshape(...)`."""
    chain = [node]
    for operator in (_RESHAPE, aten.expand.default, aten.unsqueeze.default):
        if not is_call(chain[-1], operator):
            return node
        chain.append(chain[-1].args[0])
    after, between, _, before = (value_of(one).shape for one in chain)
    kept = [(shape[0], *shape[-2:]) for shape in (before, between, after)]
    is_repeat = chain[2].args[1] == 2 and are_equal(before[:2], between[:2])
    return chain[-1] if is_repeat and all(are_equal(kept[0], one) for one in kept) else node


def merge_small_operators(graph: fx.Graph) -> None:
    """In decoding, starting an operator takes longer than most of them compute."""
    for node in list(graph.nodes):
        args = list[Any](node.args)
        if node.target is aten.mul.Tensor and is_call(args[1], aten.rsqrt.default):
            # The form in which engines recognise an RMS norm.
            root = insert(node, aten.sqrt.default, args[1].args[0])
            replace(node, insert(node, aten.div.Tensor, args[0], root))
        elif _only_reshapes(node) and _only_reshapes(source := args[0]):
            shape = [size if isinstance(size, int) else -1 for size in value_of(node).shape]
            if shape.count(-1) < 2 and all(user.op != "output" for user in node.users):
                replace(node, insert(node, _RESHAPE, source.args[0], shape))
    graph.eliminate_dead_code()


def _only_reshapes(node: Any) -> bool:
    if is_call(node, aten.transpose.int):
        shape = value_of(node).shape
        first, last = sorted(axis % len(shape) for axis in node.args[1:])
        return sum(not is_known(size == 1) for size in shape[first : last + 1]) < 2
    return is_call(node, _RESHAPE)


def multiply_in_bf16(graph: fx.Graph) -> None:
    """What autocast does to the costly operators. The compiler merges the casts away."""
    for node in [one for one in graph.nodes if one.target in _PRODUCTS]:
        if value_of(node).dtype == torch.float32:
            for source in filter(_is_float, node.all_input_nodes):
                node.replace_input_with(source, insert(node, TO_COPY, source, dtype=torch.bfloat16))
            users = list(recompute(node).users)
            wide = insert(node.next, TO_COPY, node, dtype=torch.float32)
            for user in users:
                user.replace_input_with(node, wide)


def _is_float(node: fx.Node) -> bool:
    return is_tensor(node) and value_of(node).dtype == torch.float32


def compute_only_rows_in_use(graph: fx.Graph) -> None:
    """Moves a selection of one row, as of a classifier's first token, ahead of row-wise work."""
    for node in graph.find_nodes(op="call_function", target=aten.select.int):
        source, axis, index = node.args
        if isinstance(index, int) and _sources_of_rows(source, axis) is not None:
            first = insert(node, _SLICE, source, axis, index, index + 1 or sys.maxsize)
            node.args = (first, axis, 0)
    for node in reversed(graph.nodes):
        slices = list(node.users)
        wanted = {_row_taken(one, node) for one in slices}
        if len(wanted) != 1 or (row := wanted.pop()) is None:
            continue
        if (sources := _sources_of_rows(node, row[0])) is None:
            continue
        args = list(node.args)
        for place, axis in sources.items():
            args[place] = insert(node, _SLICE, args[place], axis, *row[1:])
        if node.target is _RESHAPE:
            args[1] = [1 if axis == row[0] else size for axis, size in enumerate(args[1])]
        node.args = tuple(args)
        recompute(node)
        for one in slices:
            replace(one, node)


def _row_taken(user: fx.Node, node: fx.Node) -> tuple[int, int, int] | None:
    if user.target is not _SLICE or len(user.args) != 4 or user.all_input_nodes != [node]:
        return None
    axis, start, end = user.args[1:]
    is_one = isinstance(start, int) and end == (start + 1 or sys.maxsize)
    if not is_one or any(one.op == "output" for one in user.users):
        return None
    return axis % value_of(node).ndim, start, end  # type: ignore[return-value]


def _sources_of_rows(node: fx.Node, axis: int) -> dict[int, int] | None:
    """For each argument, the axis whose rows give the result's. None if rows are mixed."""
    if node.op != "call_function" or not is_tensor(node):
        return None
    shape, operator = value_of(node).shape, node.target
    axis %= len(shape)
    from_end, args = axis - len(shape), list[Any](node.args)
    if any(map(is_tensor, node.kwargs.values())):
        return None
    if operator is aten.linear.default:
        return {0: axis} if from_end < -1 else None
    if operator is aten.layer_norm.default:
        return {0: axis} if from_end < -len(args[1]) else None
    if operator is aten.transpose.int:
        first, second = (one % len(shape) for one in args[1:])
        return {0: {first: second, second: first}.get(axis, axis)}
    if operator is _RESHAPE:
        is_kept = are_equal(value_of(args[0]).shape[: axis + 1], shape[: axis + 1])
        return {0: axis} if is_kept else None
    if operator is ATTENTION and from_end == -2 and not arguments_of(node)["is_causal"]:
        places = [0, 3][: 1 + (len(args) > 3)]
    elif torch.Tag.pointwise in getattr(operator, "tags", ()):
        places = list(range(len(args)))
    else:
        return None
    sizes = {
        place: value_of(args[place]).shape[from_end]
        for place in places
        if is_tensor(args[place]) and value_of(args[place]).ndim >= -from_end
    }
    return {place: from_end for place, size in sizes.items() if not is_known(size == 1)}
