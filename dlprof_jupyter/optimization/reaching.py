"""Finds the functions and modules that a step or a model can reach."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

from dlprof_jupyter.optimization.functions import original_of
from dlprof_jupyter.optimization.subject import Subject

_DEEPEST = 4


def reachable(subject: Subject) -> Iterator[tuple[str, Any]]:
    """The user's functions by their variables' names, and modules by their classes'."""
    kinds = {type(module) for module in subject.model.modules()}
    reached: list[Any] = [subject.step, *subject.model.modules(), *(kind.forward for kind in kinds)]
    for home in {"__main__", *(kind.__module__ for kind in kinds)} & sys.modules.keys():
        yield from _functions_among(vars(sys.modules[home]))
    reached += [one for one in vars(sys.modules["__main__"]).values() if _is_module(one)]
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        values, reached = reached, []
        for value in (one for one in values if id(one) not in seen):
            seen.add(id(value))
            if _is_module(value):
                yield type(value).__name__, value
            elif isinstance(value, partial):
                reached += [value.func, *value.args, *value.keywords.values()]
            elif inspect.ismethod(value):
                reached += [value.__func__, *getattr(value.__self__, "__dict__", {}).values()]
            elif _is_users_function(value):
                variables = variables_of(original_of(value))
                reached += variables.values()
                yield from _functions_among(variables)


def _functions_among(variables: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, one) for name, one in variables.items() if _is_users_function(one)]


def _is_users_function(value: Any) -> bool:
    if type(value) is not FunctionType:
        return False
    return (value.__module__ or "").partition(".")[0] not in ("torch", "dlprof_jupyter")


def _is_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module)


def variables_of(function: Any) -> dict[str, Any]:
    space = function.__globals__
    variables = {name: space[name] for name in names_in(function.__code__) if name in space}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def names_in(code: Any) -> set[str]:
    inner = (names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*inner)
