"""Decides whether a small function of the user's is a fixed formula, and for how long.

Only then may something else be computed in its place. Its code must change nothing and read only
plain settings, which are checked again on every call. Its operators must be smooth, with no
comparison, clamp or look at a value or size: smooth formulas that agree on random values agree on
all, whereas an ignore label would slip through any number of samples.
"""

import builtins
import dis
import inspect
import math
import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dlprof_jupyter.optimization.functions import original_of
from dlprof_jupyter.optimization.operator_names import is_in_place, operators_named
from dlprof_jupyter.torch_compat.module_calls import is_bare

PLAIN = (bool, int, float, str, type(None), torch.dtype)
ARITHMETIC = operators_named(
    "add sub mul div truediv neg pow square sqrt rsqrt reciprocal addcmul lerp to type_as dim"
) | {Tensor.ndim.__get__}  # type: ignore[attr-defined]

_MISSING = object()
_CHANGES_SOMETHING = re.compile(r"STORE_(?!FAST)|DELETE_(?!FAST)|IMPORT_|MAKE_FUNCTION|YIELD")
_CHANGES_A_DICT = {"update", "setdefault", "pop", "popitem", "clear", "__setitem__"}
_HARMLESS = (bool, int, float, abs, min, max, isinstance, Tensor, math.log, math.exp, math.sqrt)
_HARMLESS_NAMES = ("is_scripting", "is_tracing", "_log_api_usage_once")


class NotAFormula(Exception):
    pass


class Reads:
    """All that a function reads besides its arguments. Raises NotAFormula."""

    def __init__(self, function: Callable[..., Any], operators: Collection[Any]) -> None:
        self.tensors: list[Tensor] = []
        """Their values are the caller's to watch."""
        self._operators = operators
        self._reads: list[tuple[Callable[[], Any], Any]] = []
        self._seen: set[tuple[int, int]] = set()
        self._accept(function)

    def hold(self) -> bool:
        for read, then in self._reads:
            now = read()
            if now is not then and not (type(now) is type(then) and _is_equal(now, then)):
                return False
        return True

    def _read(self, getter: Callable[..., Any], *arguments: Any) -> Any:
        read = partial(getter, *arguments)
        self._reads.append((read, value := read()))
        return value

    def _accept(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, tuple):
            for item in value:
                self._accept(item)
        elif isinstance(value, dict):
            self._read(len, value)
            for key in value:
                self._accept(self._read(value.get, key, _MISSING))
        elif isinstance(value, PLAIN) or self._is_harmless(value):
            pass
        elif isinstance(value, nn.Module) and self._read(is_bare, value):
            self._accept(self._read(getattr, value, "forward"))
        elif inspect.ismethod(value) and inspect.isfunction(value.__func__):
            self._follow(value.__func__, value.__self__)
        elif inspect.isfunction(value):
            self._follow(original_of(value), _MISSING)
        else:
            raise NotAFormula

    def _is_harmless(self, value: Any) -> bool:
        if isinstance(value, type) and issubclass(value, Exception):
            return True
        is_known = any(value is one for one in (*_HARMLESS, *self._operators))
        return is_known or (inspect.isfunction(value) and value.__name__ in _HARMLESS_NAMES)

    def _follow(self, function: Any, owner: Any) -> None:
        if (key := (id(function), id(owner))) in self._seen:
            return
        self._seen.add(key)
        code = self._read(getattr, function, "__code__")
        for defaults in ("__defaults__", "__kwdefaults__"):
            self._accept(self._read(getattr, function, defaults))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        value = _MISSING
        for step in dis.get_instructions(code):
            name, operation = step.argval, step.opname
            is_attribute = operation in ("LOAD_ATTR", "LOAD_METHOD")
            if _CHANGES_SOMETHING.match(operation) or (is_attribute and name in _CHANGES_A_DICT):
                raise NotAFormula
            if operation == "EXTENDED_ARG":
                continue
            if is_attribute and value is not _MISSING and _is_namespace(value):
                value = self._read(getattr, value, name, None)
                continue
            if value is not _MISSING:
                if value is owner:
                    # Under another name, we could not tell what is read from it.
                    raise NotAFormula
                self._accept(value)
            value = _MISSING
            if operation == "LOAD_GLOBAL":
                value = self._read(function.__globals__.get, name, vars(builtins).get(name))
            elif operation == "LOAD_DEREF":
                value = self._read(getattr, cells[name], "cell_contents", None)
            elif "LOAD_FAST" in operation and owner is not _MISSING:
                # Newer Pythons load two variables in one instruction.
                *others, last = name if isinstance(name, tuple) else (name,)
                if code.co_varnames[0] in others:
                    raise NotAFormula
                value = owner if last == code.co_varnames[0] else _MISSING


class Only(TorchFunctionMode):
    """Raises NotAFormula before any other operator runs, or a protected tensor is written to."""

    def __init__(self, operators: Collection[Any], protected: Collection[Tensor] | None) -> None:
        """With None, all tensors are protected."""
        super().__init__()
        self._operators, self._protected = operators, protected

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in self._operators or "out" in kwargs or kwargs.get("training"):
            raise NotAFormula
        if is_in_place(func) and (
            self._protected is None or id(args[0]) in map(id, self._protected)
        ):
            raise NotAFormula
        return func(*args, **kwargs)


def _is_namespace(value: Any) -> bool:
    return not isinstance(value, (Tensor, dict, tuple, list, set, *PLAIN))


def _is_equal(now: Any, then: Any) -> bool:
    """Numbers and bound methods are made anew each time."""
    return (isinstance(now, PLAIN) or inspect.ismethod(now)) and bool(now == then)
