"""Small tools for changing an exported graph, whose nodes each carry a value without data."""

from typing import Any

from torch import Tensor, fx

from dlprof_jupyter.torch_compat.exporting import is_known


def value_of(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def recompute(node: fx.Node) -> fx.Node:
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    modes = (value_of(one).fake_mode for one in node.all_input_nodes if is_tensor(one))
    with next(modes):
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    return node


def insert(before: fx.Node, operator: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        return recompute(before.graph.call_function(operator, args, kwargs))


def replace(node: fx.Node, other: Any) -> None:
    node.replace_all_uses_with(other)
    node.graph.erase_node(node)


def is_tensor(node: Any) -> bool:
    return isinstance(value_of(node), Tensor)


def is_call(node: Any, *operators: Any) -> bool:
    return isinstance(node, fx.Node) and node.target in operators


def are_equal(sizes: Any, others: Any) -> bool:
    pairs = zip(sizes, others, strict=False)
    return len(sizes) == len(others) and all(is_known(a == b) for a, b in pairs)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """By name, with the defaults."""
    named = node.normalized_arguments(None, normalize_to_only_use_kwargs=True)  # type: ignore[arg-type]
    assert named is not None
    return named.kwargs
