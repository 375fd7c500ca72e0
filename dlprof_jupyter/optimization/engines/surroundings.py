"""Everything besides its arguments that a module's result may depend on.

That is all that its modules hold, and what the user's code can reach by name. Installed libraries
are taken as they are, unless a function of theirs was replaced by one of the user's.
"""

import dis
import hashlib
import random
import sys
from collections import deque
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from enum import Enum
from functools import cache, partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dlprof_jupyter.optimization.engines.calls import NotExportable
from dlprof_jupyter.optimization.engines.libraries import is_installed
from dlprof_jupyter.optimization.reaching import names_in
from dlprof_jupyter.torch_compat.module_calls import TORCHS_ATTRIBUTES, own_tables

_PLAIN = (type(None), str, bytes, Number, np.generic, Enum, range, slice, torch.dtype, torch.device)
_MOST_VALUES = 200_000
_CALLED_UNNAMED = ("forward", "__call__", "__getattr__", "__getitem__")
# Hugging Face's notes, which no forward pass reads.
_UNREAD = {
    *("name_or_path", "_name_or_path", "_commit_hash", "transformers_version", "warnings_issued"),
    *("generation_config", "_output_capturing_hooks_installed"),
}
# These differ with what else was compiled in the same file or cell.
_INCIDENTAL = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}


class Surroundings:
    """`facts` are equal in any process for equal models. The rest is where changes would show."""

    def __init__(self, module: nn.Module) -> None:
        self.facts: list[str] = []
        self.tensors: list[Tensor] = []
        self.tables: list[dict[Any, Any]] = []
        self.readings: list[Callable[[], Any]] = []
        """Each gives an equal value while what it reads is the same."""
        self.packages: set[str] = set()
        self._places: dict[int, tuple[int, Any]] = {}
        self._names, self._spaces = {*_CALLED_UNNAMED}, list[tuple[Mapping[str, Any], set[str]]]()
        self._libraries: list[Any] = []
        self._watched: set[Any] = set()
        self._installed: list[dict[str, Any]] = []
        self._add(module)
        while self._follow_names():
            pass
        if self._names & {"environ", "getenv"}:
            raise NotExportable("it may read the environment")
        for space in self._installed:
            self._watch_for_patches(space, self._names)

    def _follow_names(self) -> bool:
        """Any attribute of a class or Python module counts, once some code has its name."""
        count = len(self.facts)
        for space, followed in list(self._spaces):
            for name in sorted(self._names & space.keys() - followed):
                followed.add(name)
                self._read(space, name)
        return len(self.facts) > count

    def _read(self, space: Mapping[str, Any], name: str) -> None:
        self.readings.append(partial(_Identical.read, space.get, name))
        self.facts.append(name)
        self._add(space[name])

    def _add(self, value: Any) -> None:
        # By type alone: isinstance and getattr would run the code of lazy modules and proxies.
        kind = type(value)
        if len(self.facts) > _MOST_VALUES:
            raise NotExportable("it can reach too much data to watch for changes")
        if issubclass(kind, _PLAIN):
            self.facts.append(repr(value))
        elif issubclass(kind, tuple):
            self._add_all("tuple", value)
        elif id(value) in self._places:
            self.facts.append(f"same as {self._places[id(value)][0]}")
        else:
            self._places[id(value)] = (len(self._places), value)
            self._add_object(value, kind)

    def _add_all(self, name: str, values: Any) -> None:
        self.facts.append(f"{name} of {len(values)}")
        for one in values:
            self._add(one)

    def _add_object(self, value: Any, kind: type) -> None:
        if issubclass(kind, Tensor):
            if kind not in (Tensor, nn.Parameter) or not value.is_cpu or value.is_nested:
                raise NotExportable(f"it holds a {kind.__name__} that is no ordinary CPU tensor")
            if value.layout is not torch.strided or value.is_quantized:
                raise NotExportable("it holds a sparse or quantised tensor")
            self.tensors.append(value)
            self.facts.append(f"{value.dtype} {value.shape}")
        elif issubclass(kind, np.ndarray):
            self.readings.append(value.tobytes)
            self.facts.append(f"{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}")
        elif issubclass(kind, list | deque):
            self.readings.append(partial(_Identical.items, value))
            self._add_all("list", value)
            self._add_own_class(value, kind)
        elif issubclass(kind, set | frozenset):
            self.readings.append(partial(frozenset, value))
            self.facts += sorted(repr(one) for one in value if isinstance(one, _PLAIN))
        elif issubclass(kind, dict):
            self._add_table(value)
            self._add_own_class(value, kind)
        elif kind is ContextVar:
            self.readings.append(partial(_Identical.read, value.get, None))
            self._add(value.get(None))
        elif issubclass(kind, random.Random | np.random.Generator | np.random.RandomState):
            raise NotExportable("it holds a generator of random numbers")
        elif kind is FunctionType:
            self._add_function(value)
        elif kind is MethodType:
            self._add_all("method", (value.__func__, value.__self__))
        elif kind is partial:
            self._add_all("partial", (value.func, value.args, value.keywords))
        elif kind in (staticmethod, classmethod, property):
            self._add(value.fget if kind is property else value.__func__)
        elif issubclass(kind, type):
            self._add_class(value)
        elif issubclass(kind, ModuleType):
            if is_installed(value.__name__):
                self._installed.append(vars(value))
            else:
                self._spaces.append((vars(value), set()))
        else:
            self._add_instance(value, kind)

    def _add_own_class(self, value: Any, kind: type) -> None:
        if not is_installed(kind.__module__):
            self._add_instance(value, kind)

    def _add_table(self, table: dict[Any, Any], left_out: Any = ()) -> None:
        self.tables.append(table)
        keys = [key for key in table if key not in left_out]
        # Attributes come in another order after unpickling; the order of layers matters.
        for key in sorted(keys) if left_out else keys:
            self._add_all("entry", (key, table[key]))

    def _add_instance(self, value: Any, kind: type) -> None:
        is_module = issubclass(kind, nn.Module)
        is_record = kind is SimpleNamespace or hasattr(kind, "__dataclass_fields__")
        is_record |= kind.__name__.endswith(("Config", "Namespace"))
        is_record |= kind.__module__.startswith("torch.distributions")
        if not (is_module or is_record) and is_installed(kind.__module__):
            # Such as a tokenizer, a logger or a trainer. Only what the user's code names counts.
            if kind.__dictoffset__:
                self._spaces.append((object.__getattribute__(value, "__dict__"), set()))
            self.facts.append(getattr(value, "__name__", "") if callable(value) else kind.__name__)
            return
        self._add(kind)
        if kind.__dictoffset__:
            self._add_table(object.__getattribute__(value, "__dict__"), _left_out(is_module))
        for name in (n for base in kind.__mro__ for n in vars(base).get("__slots__", ())):
            self.readings.append(partial(_Identical.read, getattr, value, name, None))
            self._add(getattr(value, name, None))
        # Each table costs a cache miss in every call. torch's own layers read no new entries.
        is_layer = kind.__module__.startswith("torch.nn.") and "container" not in kind.__module__
        for table in own_tables(value) if is_module else ():
            if table or not is_layer:
                self._add_table(table)

    def _add_class(self, kind: type) -> None:
        self.facts.append(kind.__name__)
        for base in (one for one in kind.__mro__ if one not in (nn.Module, object)):
            self.packages.add(base.__module__.partition(".")[0])
            if not is_installed(base.__module__):
                self._spaces.append((vars(base), called := set()))
                # Operators and constructors are called without their names.
                for name, value in (
                    () if issubclass(kind, nn.Module) else sorted(vars(base).items())
                ):
                    if name.startswith("__") and type(value) is FunctionType and _is_written(value):
                        called.add(name)
                        self._read(vars(base), name)
            elif type(forward := vars(base).get("forward")) is FunctionType:
                names = names_in(forward.__code__)
                self._watch_for_patches(vars(base), {"forward", *names})
                self._watch_for_patches(forward.__globals__, names)

    def _watch_for_patches(self, space: Mapping[str, Any], names: set[str]) -> None:
        """In an installed library, only a function of the user's counts as a fact."""
        if type(space) is dict:
            self.tables += [] if any(space is one for one in self._libraries) else [space]
            self._libraries.append(space)
        for name in sorted(names & space.keys()):
            value = space[name]
            if type(value) is ModuleType and name in ("F", "functional", "nn", "torch"):
                if (key := (id(value), *sorted(names))) not in self._watched:
                    self._watched.add(key)
                    self._watch_for_patches(vars(value), names)
            elif type(value) is FunctionType:
                self.readings += [] if type(space) is dict else [partial(space.get, name)]
                if not is_installed(value.__globals__.get("__name__")):
                    self._add(value)

    def _add_function(self, function: Any) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        if is_installed(function.__globals__.get("__name__")):
            self.facts.append(function.__name__)
            # A decorator's wrapper holds the user's function.
            held = (_contents(cell) for cell in cells)
            self._add_all("wrapper", [one for one in held if type(one) is FunctionType])
            return
        self.facts.append(_instructions(code))
        self._names |= names_in(code) | _words_in(code)
        for name in sorted(_arguments_of(code, "IMPORT_NAME") & sys.modules.keys()):
            self._add(sys.modules[name])
        self.readings.append(partial(getattr, function, "__code__"))
        self._add_all("defaults", (function.__defaults__, function.__kwdefaults__))
        for name in sorted(_arguments_of(code, "LOAD_GLOBAL") & function.__globals__.keys()):
            self._read(function.__globals__, name)
        for cell in cells:
            self.readings.append(partial(_Identical.read, _contents, cell))
            self._add(_contents(cell))


class _Identical(tuple[Any, ...]):
    """Compares by identity, since `==` on a tensor or an array gives no answer."""

    @classmethod
    def read(cls, getter: Callable[..., Any], *arguments: Any) -> "_Identical":
        return cls((getter(*arguments),))

    @classmethod
    def items(cls, values: Any) -> "_Identical":
        return cls(values)

    def __eq__(self, other: Any) -> bool:
        return list(map(id, self)) == list(map(id, other))

    __hash__ = None  # type: ignore[assignment]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@cache
def _left_out(is_module: bool) -> frozenset[str]:
    return frozenset(_UNREAD | TORCHS_ATTRIBUTES if is_module else _UNREAD)


def _is_written(function: Any) -> bool:
    """Not generated, as a dataclass's methods are."""
    return not function.__code__.co_filename.startswith("<string>") and not is_installed(
        function.__globals__.get("__name__")
    )


def _arguments_of(code: CodeType, operation: str) -> set[Any]:
    inner = (_arguments_of(one, operation) for one in code.co_consts if isinstance(one, CodeType))
    steps = dis.get_instructions(code)
    return {one.argval for one in steps if one.opname == operation}.union(*inner)


def _words_in(code: CodeType) -> set[str]:
    """Those that `getattr` might be given."""
    return {one for one in _arguments_of(code, "LOAD_CONST") if type(one) is str}


@cache
def _instructions(code: CodeType) -> str:
    def argument(step: dis.Instruction) -> str:
        if isinstance(step.argval, CodeType):
            return _instructions(step.argval)
        if step.opcode in dis.hasjrel:
            return str(sum(one.offset < step.argval for one in steps))
        is_set = isinstance(step.argval, frozenset)
        return repr(sorted(map(repr, step.argval)) if is_set else step.argval)

    steps = [one for one in dis.get_instructions(code) if one.opname not in _INCIDENTAL]
    return ";".join(f"{one.opname.replace('METHOD', 'ATTR')} {argument(one)}" for one in steps)
