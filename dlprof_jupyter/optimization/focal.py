"""Finds a focal loss in the user's code, and puts ours in its place where they agree."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.nn import sigmoid_focal_loss
from dlprof_jupyter.optimization.subject import Changes, NotApplicable, Subject
from dlprof_jupyter.optimization.survey import Survey

_Settings = tuple[float, float, str]
_Place = Callable[[Changes], None]
_PLAIN = (bool, int, float, str, type(None))
_DEEPEST = 4


class FocalStandIn:
    """Calls the user's function, unless with these arguments it behaves as ours does."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.__wrapped__ = original
        self._known: dict[str, _Settings | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pair, rest = args[:2], args[2:]
        is_pair = len(pair) == 2 and all(isinstance(one, Tensor) for one in pair)
        is_plain = all(isinstance(one, _PLAIN) for one in (*rest, *kwargs.values()))
        if is_pair and is_plain and not torch.compiler.is_compiling():
            logits, targets = pair
            if logits.shape == targets.shape and targets.is_floating_point():
                owner = vars(getattr(self.__wrapped__, "__self__", FocalStandIn))
                own = [value for value in owner.values() if isinstance(value, _PLAIN)]
                if (key := repr((logits.dim(), rest, kwargs, own))) not in self._known:
                    self._known[key] = _settings_of(
                        lambda x, t: self.__wrapped__(x, t, *rest, **kwargs), logits.dim()
                    )
                if settings := self._known[key]:
                    return sigmoid_focal_loss(logits, targets, *settings)
        return self.__wrapped__(*args, **kwargs)


def plan_focal_loss(subject: Subject, _: Survey) -> list[str]:
    if not (names := sorted({name for name, _ in _places(subject)})):
        raise NotApplicable("the step uses no function or module with 'focal' in its name")
    return names


def focal_loss(subject: Subject, names: list[str], changes: Changes) -> None:
    places = [(name, replace) for name, replace in _places(subject) if name in names]
    if missing := set(names) - {name for name, _ in places}:
        raise ArgumentError(f"The step does not use {', '.join(sorted(missing))}.")
    for _, replace in places:
        replace(changes)


def _settings_of(loss: Callable[[Tensor, Tensor], Any], axes: int) -> _Settings | None:
    """Alpha and gamma follow from single values. Then soft targets of two shapes must agree."""

    def at(logit: float, target: float) -> float:
        values = (torch.full((1,) * axes, one, dtype=torch.float64) for one in (logit, target))
        return float(loss(*values))

    with suppress(Exception), torch.no_grad():
        miss = 1 / (1 + math.e)
        falls_to = at(1, 1) / at(0, 1) * math.log(2) / -math.log(1 - miss)
        gamma = round(math.log(falls_to) / math.log(2 * miss), 6)
        positive, negative = (round(at(0, t) * 2**gamma / math.log(2), 6) for t in (1, 0))
        alpha = -1.0 if positive == negative == 1 else positive
        random = torch.Generator().manual_seed(0)
        draw = partial(torch.rand, generator=random, dtype=torch.float64)
        pairs = [(24 * draw((size,) * axes) - 12, draw((size,) * axes)) for size in (3, 4)]
        for reduction in ("none", "sum", "mean"):
            results = [(loss(*p), sigmoid_focal_loss(*p, alpha, gamma, reduction)) for p in pairs]
            if all(a.shape == b.shape and torch.allclose(a, b) for a, b in results):
                return alpha, gamma, reduction
    return None


def _places(subject: Subject) -> Iterator[tuple[str, _Place]]:
    """Globals, closure variables and modules that the step or the model can reach."""
    seen: set[Any] = set()
    kinds = {type(module) for module in subject.model.modules()}
    spaces = [vars(sys.modules[k.__module__]) for k in kinds if k.__module__ in sys.modules]
    for space in spaces:
        yield from _in_namespace(space, list(space), seen)
    reached = [subject.step, *subject.model.modules(), *(kind.forward for kind in kinds)]
    for _ in range(_DEEPEST):
        values, reached = reached, []
        for value in values:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, nn.Module):
                if _is_focal(type(value).__name__) and "forward" not in vars(value):
                    yield type(value).__name__, partial(_replace_forward, value)
            elif isinstance(value, partial):
                reached += [value.func, *value.args, *value.keywords.values()]
            elif inspect.ismethod(value):
                reached += [value.__func__, *getattr(value.__self__, "__dict__", {}).values()]
            elif inspect.isfunction(value) and not _is_library(value):
                space = value.__globals__
                names = [name for name in _names_in(value.__code__) if name in space]
                yield from _in_namespace(space, names, seen)
                reached += [space[name] for name in names]
                cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
                for name, cell in cells:
                    with suppress(ValueError):
                        reached.append(content := cell.cell_contents)
                        if _is_candidate(name, content) and id(cell) not in seen:
                            seen.add(id(cell))
                            yield name, partial(_replace_cell, cell)


def _in_namespace(
    space: dict[str, Any], names: list[str], seen: set[Any]
) -> Iterator[tuple[str, _Place]]:
    for name in names:
        if _is_candidate(name, space[name]) and (id(space), name) not in seen:
            seen.add((id(space), name))
            yield name, partial(_replace_global, space, name)


def _names_in(code: Any) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*inner)


def _is_focal(name: str) -> bool:
    return "focal" in name.lower()


def _is_candidate(name: str, value: Any) -> bool:
    return inspect.isfunction(value) and _is_focal(name) and not _is_library(value)


def _is_library(function: Any) -> bool:
    return (function.__module__ or "").partition(".")[0] in ("torch", "dlprof_jupyter")


def _replace_global(space: dict[str, Any], name: str, changes: Changes) -> None:
    original = space[name]
    space[name] = stand_in = FocalStandIn(original)

    def put_back() -> None:
        # The user may have defined the function anew since.
        if space.get(name) is stand_in:
            space[name] = original

    changes.callback(put_back)


def _replace_cell(cell: Any, changes: Changes) -> None:
    changes.callback(setattr, cell, "cell_contents", cell.cell_contents)
    cell.cell_contents = FocalStandIn(cell.cell_contents)


def _replace_forward(module: nn.Module, changes: Changes) -> None:
    changes.set(module, "forward", FocalStandIn(module.forward))
