"""Finds code in a model that reads tensors without asking them, and so would misread special ones.

Such a call cannot be intercepted, so it is looked for beforehand, by following names.
"""

import mmap
import sys
from collections.abc import Iterable, Mapping
from functools import cache, partial
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import chain
from operator import call, is_not
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn, to_dlpack  # type: ignore[attr-defined]
from torch.autograd import Variable

from dlprof_jupyter.optimization.reaching import names_in, variables_of
from dlprof_jupyter.torch_compat.module_calls import call_tables

_TRUSTED = {*sys.stdlib_module_names, "torch", "dlprof_jupyter"}
_CALLED_UNNAMED = ("forward", "__call__")
_Space = Mapping[str, Any]


class RawAccess:
    """Of one module and all that it holds. It looks again when code on its way is replaced."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._look()

    def is_possible(self) -> bool:
        now = self._code_in_place()
        if len(now) != len(self._code) or any(map(is_not, now, self._code)):
            self._look()
        return self._is_possible

    def _look(self) -> None:
        tables, spaces, names = call_tables(self._module), list[_Space](), {*_CALLED_UNNAMED}
        self._is_possible = _is_reached([self._module, *_values_of(tables)], names, spaces)
        self._tables = tables
        # A `forward` may be set on an instance that has none of its own yet.
        self._lookups = [
            partial(space.get, name)
            for space in spaces
            for name in space.keys() & names | {"forward"}
        ]
        self._code = self._code_in_place()

    def _code_in_place(self) -> list[Any]:
        values = chain(_values_of(self._tables), map(call, self._lookups))
        return [one for one in values if callable(one) or type(one) is ModuleType]


def _values_of(tables: Iterable[dict[Any, Any]]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, filter(None, tables))))


def _is_reached(roots: Iterable[Any], names: set[str], spaces: list[_Space]) -> bool:
    """Any attribute of anything reached counts, once some code that is reached has its name.

    The names and the namespaces that it meets are added to those given.
    """
    spaces.append(sys.modules)
    seen: dict[int, Any] = {}
    values = list(roots)
    while values := [one for one in values if id(one) not in seen]:
        while values:
            if id(value := values.pop()) in seen:
                continue
            if value is Variable or value is to_dlpack or _is_extension(value):
                return True
            seen[id(value)] = value
            values += _parts_of(value, names, spaces)
        spaces[:] = {id(one): one for one in spaces}.values()
        values = [space[name] for space in spaces for name in space.keys() & names]
    return False


def _parts_of(value: Any, names: set[str], spaces: list[_Space]) -> list[Any]:
    # By type alone: isinstance and getattr would run the code of lazy modules and proxies.
    kind = type(value)
    if kind is FunctionType:
        variables = variables_of(value)
        if _is_trusted(value.__globals__.get("__name__")):
            # A decorator's wrapper holds the user's function.
            return [variables.get(name) for name in value.__code__.co_freevars]
        names |= names_in(value.__code__)
        spaces.append(value.__globals__)
        return [*variables.values(), *(value.__defaults__ or ())]
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind in (staticmethod, classmethod, property):
        return [value.fget if kind is property else value.__func__]
    if kind in (list, tuple, dict):
        return list(filter(callable, value.values() if kind is dict else value))
    if issubclass(kind, type):
        spaces += [vars(base) for base in value.__mro__ if not _is_trusted(base.__module__)]
        return []
    if kind.__dictoffset__ and not issubclass(kind, Tensor):
        spaces.append(object.__getattribute__(value, "__dict__"))
    return [kind]


def _is_trusted(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _TRUSTED


def _is_extension(value: Any) -> bool:
    """A function or class of native code that was built against torch."""
    if type(value) is not BuiltinFunctionType and type(value).__name__ != "pybind11_type":
        return False
    if not (home := value.__module__) or _is_trusted(home):
        return False
    if path := getattr(sys.modules.get(home), "__file__", None):
        return path.endswith(tuple(EXTENSION_SUFFIXES)) and _unwraps_tensors(path)
    # As with cpp_extension.load, which does not list what it loads.
    return True


@cache
def _unwraps_tensors(path: str) -> bool:
    """Native code gets at the tensor inside a Python object only through this library of torch."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(b"torch_python") >= 0
    except OSError:
        return True
