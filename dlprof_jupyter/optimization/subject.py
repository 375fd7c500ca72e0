"""What remedies act on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.torch_compat.compiling import is_compiled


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

    def check_not_compiled(self) -> None:
        if any(map(is_compiled, self.model.modules())):
            raise ArgumentError("The model is compiled. Pass the plain one, or undo() first.")

    def run_widely(self) -> object:
        """A step that stands for a job has more of the job's calls than are worth timing."""
        return getattr(getattr(self.step, "func", self.step), "run_widely", self.step)()

    def module(self, path: str) -> nn.Module:
        try:
            return self.model.get_submodule(path)
        except AttributeError:
            raise ArgumentError(f"The model has no module {path!r}.") from None

    def paths_of(self, is_wanted: Callable[[nn.Module], bool]) -> list[str]:
        return [path for path, module in self.model.named_modules() if is_wanted(module)]

    def optimized(self) -> list[torch.Tensor]:
        groups = self.optimizer.param_groups if self.optimizer else ()
        return [parameter for group in groups for parameter in group["params"]]
