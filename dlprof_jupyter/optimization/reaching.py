"""Finds functions and modules by name, among all that a step or a model can reach."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from dlprof_jupyter.optimization.subject import Subject

_DEEPEST = 4


class Variable(NamedTuple):
    """A global or a closure variable."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], None]


def reachable(subject: Subject, is_wanted: Callable[[str], bool]) -> Iterator[Variable | nn.Module]:
    """Variables go by their own names, and modules by their classes'. Some come twice."""
    kinds = {type(module) for module in subject.model.modules()}
    reached: list[Any] = [subject.step, *subject.model.modules(), *(kind.forward for kind in kinds)]
    for home in {"__main__", *(kind.__module__ for kind in kinds)} & sys.modules.keys():
        space = vars(sys.modules[home])
        yield from (_global(space, name) for name in list(space) if is_wanted(name))
    reached += [one for one in vars(sys.modules["__main__"]).values() if _is_module(one)]
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        values, reached = reached, []
        for value in (one for one in values if id(one) not in seen):
            seen.add(id(value))
            if _is_module(value):
                if is_wanted(type(value).__name__):
                    yield value
            elif isinstance(value, partial):
                reached += [value.func, *value.args, *value.keywords.values()]
            elif inspect.ismethod(value):
                reached += [value.__func__, *getattr(value.__self__, "__dict__", {}).values()]
            elif is_users_function(value):
                for variable in _variables_of(value):
                    with suppress(ValueError):
                        reached.append(variable.get())
                        if is_wanted(variable.name):
                            yield variable


def is_users_function(value: Any) -> bool:
    if not inspect.isfunction(value):
        return False
    return (value.__module__ or "").partition(".")[0] not in ("torch", "dlprof_jupyter")


def _is_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module)


def _variables_of(function: Any) -> Iterator[Variable]:
    space = function.__globals__
    yield from (_global(space, name) for name in _names_in(function.__code__) if name in space)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Variable(name, *(partial(f, cell, "cell_contents") for f in (getattr, setattr)))


def _global(space: dict[str, Any], name: str) -> Variable:
    return Variable(name, partial(space.get, name), partial(space.__setitem__, name))


def _names_in(code: Any) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*inner)
