"""What remedies act on, and the record of what they changed."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from dlprof_jupyter.base.errors import ArgumentError

_S = TypeVar("_S", bound="StandIn")
_ABSENT = object()


class NotApplicable(Exception):
    """Why a remedy has nothing to work on."""


class Subject(NamedTuple):
    step: Callable[[], Any]
    model: nn.Module
    optimizer: torch.optim.Optimizer | None

    def unwrapped(self) -> "Subject":
        """Accelerate's and Lightning's optimizers only pass calls on to the real one."""
        optimizer = self.optimizer
        while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            shares_groups = inner.param_groups is getattr(optimizer, "param_groups", None)
            if inner is optimizer or not shares_groups:
                break
            optimizer = inner
        return self._replace(optimizer=optimizer)

    def check(self) -> None:
        for name, value, kind, wanted in (
            ("step", self.step, Callable, "a function that runs one step"),
            ("model", self.model, nn.Module, "a torch.nn.Module"),
            ("optimizer", self.optimizer, torch.optim.Optimizer | None, "a torch optimizer"),
        ):
            if not isinstance(value, kind):  # type: ignore[arg-type]
                raise ArgumentError(f"{name} must be {wanted}, not a {type(value).__name__}.")
        if any(not one.is_cpu for one in self.model.parameters()):
            raise ArgumentError("The model is on a GPU or the like; remedies are for CPUs.")

    def module(self, path: str) -> nn.Module:
        try:
            return self.model.get_submodule(path)
        except AttributeError:
            raise ArgumentError(f"The model has no module {path!r}.") from None

    def optimized(self) -> list[torch.Tensor]:
        groups = self.optimizer.param_groups if self.optimizer else ()
        return [parameter for group in groups for parameter in group["params"]]


class StandIn:
    """Takes the place of one module's `forward`. Parameters and their names stay as they are."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @property
    def __wrapped__(self) -> Any:
        """Libraries read the signature of `forward` to decide what to pass to it."""
        return type(self.module).forward.__get__(self.module)


class Changes(ExitStack):
    """Closing it undoes them, last first."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.put(vars(owner), name, value)

    def put(self, mapping: dict[str, Any], key: str, value: Any) -> None:
        before = mapping.get(key, _ABSENT)
        if before is _ABSENT:
            self.callback(mapping.pop, key, None)
        else:
            self.callback(mapping.__setitem__, key, before)
        mapping[key] = value

    def stand_in(self, module: nn.Module, kind: type[_S]) -> _S:
        """The module's stand-in of this kind, which several remedies may share."""
        present = vars(module).get("forward")
        if isinstance(present, kind):
            return present
        if present is not None:
            raise ArgumentError(f"The forward of this {type(module).__name__} is already replaced.")
        made = kind(module)
        self.set(module, "forward", made)
        return made


def is_plain_float(tensor: torch.Tensor) -> bool:
    """Whether our own kernels may be used on it."""
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_nested
    is_float = tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_dense and is_float and tensor.is_cpu and tensor.numel() > 0


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in tensors)
