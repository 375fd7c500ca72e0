"""Walks nested arguments and results, such as tuples, dicts and Hugging Face's outputs."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils._pytree import (
    keystr,
    tree_flatten,
    tree_leaves,
    tree_leaves_with_path,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "leaves_by_path",
    "map_tensors",
    "tensors_in",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

_DEEPEST = 4


def leaves_by_path(values: object, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Also inside what torch takes for a leaf: a tokenizer's batch, a dataclass, a namespace."""
    for path, leaf in tree_leaves_with_path(values):
        if depth < _DEEPEST and (members := _members(leaf)):
            inner = leaves_by_path(members, depth + 1)
            yield from ((keystr(path) + rest, one) for rest, one in inner)
        else:
            yield keystr(path), leaf


def tensors_in(values: object, depth: int = 0) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif depth < _DEEPEST and (members := _members(leaf)):
            found += tensors_in(members, depth + 1)
    return found


def map_tensors(change: Callable[[Tensor], Tensor], values: Any, depth: int = 0) -> Any:
    """Reaches what `tensors_in` does. A container of the user's is copied only if it must be."""

    def changed(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        is_fixed = isinstance(leaf, Mapping) and not isinstance(leaf, MutableMapping)
        if depth == _DEEPEST or is_fixed or not (members := _members(leaf)):
            return leaf
        new = map_tensors(change, members, depth + 1)
        if all(a is b for a, b in zip(tensors_in(members), tensors_in(new), strict=True)):
            return leaf
        twin = copy.copy(leaf)
        for name, value in new.items():
            (twin if isinstance(twin, MutableMapping) else vars(twin))[name] = value
        return twin

    return tree_map(changed, values)


def _members(leaf: Any) -> dict[Any, Any] | None:
    if isinstance(leaf, Mapping):
        return dict(leaf)
    is_record = isinstance(leaf, SimpleNamespace) or hasattr(type(leaf), "__dataclass_fields__")
    return dict(vars(leaf)) if is_record and hasattr(leaf, "__dict__") else None
