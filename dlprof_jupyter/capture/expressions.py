"""Finds the Python that reaches an object from a cell, such as `net` or `loaders['train']`."""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.nn import Module

from dlprof_jupyter.capture.module_paths import is_library

_MOST_WATCHED, _MOST_VISITED, _MOST_MEMBERS, _DEEPEST = 256, 5000, 200, 4
_OPAQUE = (type, ModuleType, FunctionType, Tensor)
_HISTORY = ("In", "Out")


class Expressions:
    """Objects are watched weakly, and looked for at the end, when the names are as a later cell
    will find them."""

    def __init__(self) -> None:
        self._watched: WeakValueDictionary[tuple[Hashable, int], Any] = WeakValueDictionary()
        self._variables: dict[str, Any] | None = None

    def watch(self, key: Hashable, value: object) -> None:
        if self._variables is None:
            self._variables = _cell_variables()
        if len(self._watched) < _MOST_WATCHED:
            self._watched[key, id(value)] = value

    def found(self) -> dict[Hashable, tuple[str, ...]]:
        """For each key, the shortest expression of each of its objects that has one."""
        watched = dict(self._watched)
        shortest = _search(self._variables or {}, {identity for _, identity in watched})
        found: dict[Hashable, tuple[str, ...]] = {}
        for key, identity in watched:
            if identity in shortest:
                found[key] = (*found.get(key, ()), shortest[identity])
        return found


def _cell_variables() -> dict[str, Any]:
    """Those of the running cell or script. A module that is being imported has a spec."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__") is None:
            return frame.f_globals  # type: ignore[no-any-return]
        frame = frame.f_back
    return vars(sys.modules["__main__"])


def _search(variables: dict[str, Any], wanted: set[int]) -> dict[int, str]:
    queue = deque(
        (name, value, 0, False)
        for name, value in list(variables.items())
        if _is_public(name) and name not in _HISTORY
    )
    found: dict[int, str] = {}
    seen: set[int] = set()
    while queue and len(found) < len(wanted):
        expression, value, depth, in_framework = queue.popleft()
        kind = type(value)
        # A framework keeps its model, but may make its optimizers and loaders anew for each run.
        if id(value) in wanted and (not in_framework or issubclass(kind, Module)):
            found.setdefault(id(value), expression)
        if id(value) in seen or depth == _DEEPEST or len(seen) + len(queue) > _MOST_VISITED:
            continue
        seen.add(id(value))
        with suppress(Exception):
            package = kind.__module__.partition(".")[0]
            in_framework |= package not in sys.stdlib_module_names and is_library(package)
            members = list(islice(_members(value), _MOST_MEMBERS))
            queue.extend((expression + how, one, depth + 1, in_framework) for how, one in members)
    return found


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """Runs none of the user's code: no property, no `__getattr__` and no `__iter__`."""
    kind = type(value)
    if kind in (list, tuple):
        yield from ((f"[{index}]", one) for index, one in enumerate(value))
    elif kind in (dict, OrderedDict, defaultdict):
        items = islice(value.items(), _MOST_MEMBERS)
        yield from ((f"[{key!r}]", one) for key, one in items if type(key) in (str, int))
    elif not issubclass(kind, _OPAQUE):
        attributes = object.__getattribute__(value, "__dict__")
        if issubclass(kind, Module):
            for name, one in attributes["_modules"].items():
                yield f".{name}" if name.isidentifier() else f".get_submodule({name!r})", one
        yield from ((f".{name}", one) for name, one in attributes.items() if _is_public(name))


def _is_public(name: object) -> bool:
    return type(name) is str and name.isidentifier() and not name.startswith("_")
