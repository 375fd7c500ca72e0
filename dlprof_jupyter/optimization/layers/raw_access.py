"""Finds code in a model that reads tensors without asking them, and so would misread special ones.

Such a call cannot be intercepted, so it is looked for beforehand, by following names.
"""

import mmap
import sys
from collections.abc import Iterable, Mapping
from functools import cache, partial
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn, to_dlpack  # type: ignore[attr-defined]
from torch.autograd import Variable

from dlprof_jupyter.optimization.reaching import names_in, variables_of
from dlprof_jupyter.torch_compat.module_calls import forward_hook_tables

_TRUSTED = {*sys.stdlib_module_names, "torch", "dlprof_jupyter"}
_CALLED_UNNAMED = ("forward", "__call__")


class RawAccess:
    """Of one module and all that it holds. Hooks are looked at again whenever they change."""

    def __init__(self, module: nn.Module) -> None:
        self._in_code = _is_reached(module.modules())
        self._tables = forward_hook_tables(module)
        self._hooks_seen: tuple[list[int], bool] = ([], False)

    def is_possible(self) -> bool:
        if self._in_code or not any(self._tables):
            return self._in_code
        hooks = {number: hook for table in self._tables for number, hook in table.copy().items()}
        if list(hooks) != self._hooks_seen[0]:
            self._hooks_seen = list(hooks), _is_reached(hooks.values())
        return self._hooks_seen[1]


def _is_reached(roots: Iterable[Any]) -> bool:
    """Any attribute of anything reached counts, once some code that is reached has its name."""
    names: set[str] = set(_CALLED_UNNAMED)
    spaces: list[Mapping[str, Any]] = [sys.modules]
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
        values = [space[name] for space in spaces for name in space.keys() & names]
    return False


def _parts_of(value: Any, names: set[str], spaces: list[Mapping[str, Any]]) -> list[Any]:
    # By type alone: isinstance and getattr would run the code of lazy modules and proxies.
    kind = type(value)
    if kind is FunctionType:
        variables = variables_of(value)
        if _is_trusted(value.__globals__.get("__name__")):
            # A decorator's wrapper holds the user's function.
            return [variables.get(name) for name in value.__code__.co_freevars]
        names |= names_in(value.__code__)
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
