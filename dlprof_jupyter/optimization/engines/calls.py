"""Takes a call apart into its tensors and its form, and puts results together again.

A form is a nested tuple that holds everything but the tensors' sizes and values. Counters inside
objects, such as the length of a cache, count as sizes. A call may change the containers that it is
given, as decoding does with its cache, so those changes are part of its result.
"""

import hashlib
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from dlprof_jupyter.optimization.engines.libraries import is_installed

Form = tuple[Any, ...]

_PLAIN = {type(None), bool, int, float, str, torch.dtype, torch.device}
_BASES = (OrderedDict, dict, list, tuple, object)
_NUMBER, _MOST_PARTS = ("number",), 4096
_HEAP_TYPE = 1 << 9


class NotExportable(Exception):
    """Why not, as the end of a sentence."""


class NeverExportable(NotExportable):
    """Not even for fixed sizes."""


class Parts:
    """Of a call. Raises NotExportable for arguments that an engine cannot be given."""

    are_arguments = True

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.containers: list[Any] = []
        self._met: dict[int, Form] = {}
        self.form: Form = (
            tuple([self._form(one, False) for one in args]),
            tuple([(name, self._form(kwargs[name], False)) for name in kwargs]),
        )

    def sizes(self) -> tuple[int, ...]:
        return (*[size for one in self.tensors for size in one.shape], *self.numbers)

    @property
    def has_state(self) -> bool:
        return any(state_among(self.form))

    def made_again(
        self, tensors: Sequence[Tensor] | None = None, numbers: Sequence[Any] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments in new containers, so that a call with them changes none of these."""
        made = _Assembly(tensors or self.tensors, self.numbers if numbers is None else numbers)
        args = tuple(map(made.value, self.form[0]))
        return args, {name: made.value(form) for name, form in self.form[1]}

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Parts":
        return Parts(*self.made_again(tensors))

    def __reduce__(self) -> tuple[Any, ...]:
        return Parts, self.made_again()

    def _form(self, value: Any, counts: bool) -> Form:
        kind: Any = type(value)
        if counts and (kind is int or kind is torch.SymInt):
            self.numbers.append(value)
            return _NUMBER
        if kind in _PLAIN:
            return ("value", kind, value)
        if known := self._met.get(id(value)):
            return known
        if isinstance(value, Tensor):
            self._met[id(value)] = ("same tensor", len(self.tensors))
            self.tensors.append(value)
            return self._tensor_form(value)
        if isinstance(value, type | Enum):
            return ("value", kind, value)
        base = _base_of(kind)
        if base is None or len(self.containers) + len(self.tensors) > _MOST_PARTS:
            raise NotExportable(f"it takes or returns a {kind.__name__}")
        if self.are_arguments and _has_own_behaviour(kind):
            raise NotExportable(f"it takes a {kind.__name__}, whose methods could change unseen")
        if base is not tuple:
            self._met[id(value)] = ("same container", len(self.containers))
            self.containers.append(value)
        return ("container", kind, *self._filling(value, base, counts))

    def _filling(self, value: Any, base: Any, counts: bool) -> tuple[Form, Form]:
        items, attributes = _contents(value, base)
        if len(items) > _MOST_PARTS or not all(type(key) in _PLAIN for key, _ in items):
            raise NotExportable(f"it takes or returns a {base.__name__} that is large or unusual")
        return (
            tuple([(key, self._form(one, counts)) for key, one in items]),
            tuple([(name, self._form(one, True)) for name, one in attributes]),
        )

    def _tensor_form(self, tensor: Tensor) -> Form:
        is_usual = type(tensor) is Tensor or type(tensor) is nn.Parameter
        is_usual = is_usual and not tensor.is_neg()
        if not (is_usual and tensor.is_cpu and tensor.layout is torch.strided) or tensor.is_nested:
            raise NotExportable("it takes a tensor that is not an ordinary one on the CPU")
        return ("tensor", tensor.dtype, tensor.ndim, is_channels_last(tensor))


class Outcome(Parts):
    """What a call returned and did to its arguments. It calls `function` with them."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(args, kwargs)
        inputs, self.numbers, self.are_arguments = len(self.tensors), [], False
        before = [_contents(one, _base_of(one.__class__)) for one in self.containers]
        self.result = function(*args, **kwargs)
        result, changes = self._form(self.result, True), []
        for place, (one, then) in enumerate(zip(list(self.containers), before, strict=False)):
            base = _base_of(one.__class__)
            if not all(map(_is_unchanged, _contents(one, base), then)):
                changes.append((place, self._filling(one, base, True)))
        self.form, self.tensors = (result, tuple(changes)), self.tensors[inputs:]

    def _tensor_form(self, tensor: Tensor) -> Form:
        return ("tensor", tensor.dtype, tensor.ndim, False)


def put_together(form: Form, call: Parts, tensors: Sequence[Tensor], numbers: Sequence[int]) -> Any:
    """The result of an `Outcome` with these values. It makes that outcome's changes to `call`."""
    made = _Assembly(tensors, numbers, call)
    result = made.value(form[0])
    for place, filling in form[1]:
        made.refill(call.containers[place], *filling)
    return result


def state_among(form: Form) -> list[bool]:
    """For each tensor, whether it lies in a cache that earlier calls have filled."""

    def flags(part: Form, is_state: bool) -> list[bool]:
        if part[0] != "container":
            return [is_state] * (part[0] == "tensor")
        is_state = is_state or hasattr(part[1], "get_seq_length")
        return [flag for _, inner in part[2] + part[3] for flag in flags(inner, is_state)]

    parts = (*form[0], *(one for _, one in form[1]))
    return [flag for part in parts for flag in flags(part, False)]


def keyword_order(module: nn.Module) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Puts named parameters in one order. That of the rest stays, since code can see it."""
    named = (
        one
        for one in _parameters_of(module)
        if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)
    )
    ranks = {one.name: place for place, one in enumerate(named)}

    def ordered(kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: kwargs[name] for name in sorted(kwargs, key=lambda n: ranks.get(n, 1 << 30))}

    return ordered


def _parameters_of(module: nn.Module) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError):
        return []


def is_channels_last(tensor: Tensor) -> bool:
    if tensor.ndim != 4 or tensor.is_contiguous():
        return False
    return tensor.is_contiguous(memory_format=torch.channels_last)


def digest_of(value: Any) -> str:
    """Of a form, or other plain data. It is the same in every process."""

    def text(part: Any) -> str:
        if isinstance(part, tuple | list):
            return f"({','.join(map(text, part))})"
        return part.__name__ if isinstance(part, type) else repr(part)

    return hashlib.sha256(text(value).encode()).hexdigest()[:24]


def input_names(module: nn.Module, form: Form) -> list[str]:
    """One for each tensor, such as `input_ids` or `past_key_values.layers.0.keys`."""
    names = [one.name for one in _parameters_of(module) if one.kind <= one.POSITIONAL_OR_KEYWORD]
    names += [f"input_{place}" for place in range(len(names), len(form[0]))]
    return list(_names((*zip(names, form[0], strict=False), *form[1]), ""))


def output_names(call: Parts, outcome: Form) -> list[str]:
    result, changes = outcome
    is_record = result[0] == "container" and any(type(key) is str for key, _ in result[2])
    names = list(_names(result[2] + result[3] if is_record else [("output", result)], ""))
    for place, (items, attributes) in changes:
        names += _names(items + attributes, "" if place == 0 and items else f"new.{place}.")
    return names


def _names(entries: Sequence[tuple[Any, Form]], prefix: str) -> Iterator[str]:
    for key, form in entries:
        if form[0] == "tensor":
            yield f"{prefix}{key}"
        elif form[0] == "container":
            yield from _names(form[2] + form[3], f"{prefix}{key}.")


class _Assembly:
    """Goes through a form in the order in which it was written, so that places agree."""

    def __init__(
        self, tensors: Sequence[Tensor], numbers: Sequence[Any], call: Parts | None = None
    ) -> None:
        self._new_tensors, self._numbers = iter(tensors), iter(numbers)
        self._tensors = [*call.tensors, *tensors] if call else tensors
        self._containers = list(call.containers) if call else []

    def value(self, form: Form) -> Any:
        match form[0]:
            case "value":
                return form[2]
            case "tensor":
                return next(self._new_tensors)
            case "same tensor":
                return self._tensors[form[1]]
            case "number":
                return next(self._numbers)
            case "same container":
                return self._containers[form[1]]
        _, kind, items, attributes = form
        base: Any = _base_of(kind)
        if base is tuple:
            return tuple.__new__(kind, [self.value(one) for _, one in items])
        maker = kind if issubclass(kind, SimpleNamespace) else base
        self._containers.append(container := maker.__new__(kind))
        self.refill(container, items, attributes)
        return container

    def refill(self, container: Any, items: Form, attributes: Form) -> None:
        base: Any = _base_of(container.__class__)
        if base is list:
            list.__setitem__(container, slice(None), [self.value(one) for _, one in items])
        elif base is not object:
            base.clear(container)
            for key, one in items:
                base.__setitem__(container, key, self.value(one))
        if attributes or base is object:
            own = container.__dict__
            own.clear()
            for name, one in attributes:
                own[name] = self.value(one)


@cache
def _base_of(kind: Any) -> Any:
    """The built-in type that holds its items; None if it has state that we could not copy."""
    if kind is SimpleNamespace:
        return object
    for one in kind.__mro__:
        if one in _BASES:
            break
        is_native = not one.__flags__ & _HEAP_TYPE or inspect.isbuiltin(vars(one).get("__new__"))
        if is_native or vars(one).get("__slots__") or "__call__" in vars(one):
            return None
    base = next(one for one in _BASES if issubclass(kind, one))
    is_symbolic = kind in (torch.SymInt, torch.SymFloat, torch.SymBool)
    return None if is_symbolic or (base is object and not kind.__dictoffset__) else base


@cache
def _has_own_behaviour(kind: Any) -> bool:
    """Whether a class of the user's is more than a record."""
    fields = {*getattr(kind, "__dataclass_fields__", ()), *getattr(kind, "_fields", ())}
    own = (vars(one) for one in kind.__mro__ if not is_installed(one.__module__))
    return any(name[0] != "_" and name not in fields for space in own for name in space)


def _contents(value: Any, base: Any) -> tuple[list[tuple[Any, Any]], list[tuple[str, Any]]]:
    if base is object:
        return [], list(value.__dict__.items())
    if base is tuple:
        return list(enumerate(value)), []
    items = enumerate(list.__iter__(value)) if base is list else base.items(value)
    return list(items), list(getattr(value, "__dict__", {}).items())


def _is_unchanged(now: list[tuple[Any, Any]], then: list[tuple[Any, Any]]) -> bool:
    if len(now) != len(then):
        return False
    return all(a[0] == b[0] and a[1] is b[1] for a, b in zip(now, then, strict=True))
