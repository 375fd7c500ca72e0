"""Calls of a model that were kept from a job, and the step that makes them again."""

import inspect
import io
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dlprof_jupyter.optimization.changes import Call
from dlprof_jupyter.optimization.equivalence import STEPS
from dlprof_jupyter.torch_compat.trees import map_tensors, tensors_in

_SHARED = (Tensor, nn.Module, type, FunctionType, MethodType)


class KeptArguments:
    """Each use gets new containers around the same tensors, since a call may add to a cache."""

    def __init__(self, arguments: Any) -> None:
        self._parts: list[Any] = []
        places: dict[int, int] = {}
        # Kept alive, so that no id is used twice.
        originals = []

        class Splitter(pickle.Pickler):
            def persistent_id(_, value: Any) -> int | None:
                if not isinstance(value, _SHARED):
                    return None
                if id(value) not in places:
                    places[id(value)] = len(self._parts)
                    originals.append(value)
                    self._parts.append(_own_copy(value) if _is_data(value) else value)
                return places[id(value)]

        Splitter(file := io.BytesIO()).dump(arguments)
        self._structure = file.getvalue()

    @property
    def bytes(self) -> int:
        return sum(one.numel() * one.element_size() for one in self._parts if _is_data(one))

    def fresh(self, change: Callable[[Tensor], Tensor] | None = None) -> Any:
        # The original was no leaf, so the model may have changed it in place.
        parts = [one.clone() if _is_data(one) and one.requires_grad else one for one in self._parts]
        if change:
            parts = [change(one) if _is_data(one) else one for one in parts]

        class Joiner(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return parts[place]

        return Joiner(io.BytesIO(self._structure)).load()


class KeptCall:
    """With the gradients that came back to its outputs, which stand in for the job's loss."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.module, self.arguments = module, KeptArguments((args, kwargs))
        self.training = [one.training for one in module.modules()]
        self.gradients: dict[int, Tensor] = {}
        self._autograd = (torch.is_inference_mode_enabled(), torch.is_grad_enabled())
        self._autocast = (torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))

    def make_first(self, proceed: Call, args: Any, kwargs: Any) -> Any:
        outputs = proceed(*args, **kwargs)
        if not any(one.requires_grad for one in tensors_in(outputs)):
            return outputs
        # A copy gets only what comes from outside, and not a loss's gradient to its own logits.
        outputs = map_tensors(lambda t: t.clone() if t.requires_grad else t, outputs)
        for place, output in enumerate(tensors_in(outputs)):
            if output.requires_grad:
                output.register_hook(partial(self._keep_gradient, place))
        return outputs

    def set_modes(self) -> None:
        for module, training in zip(self.module.modules(), self.training, strict=True):
            module.training = training

    def make_again(self, sign: int, change: Callable[[Tensor], Tensor] | None = None) -> Any:
        with (
            torch.inference_mode(self._autograd[0]),
            torch.set_grad_enabled(self._autograd[1]),
            torch.autocast("cpu", *self._autocast),
        ):
            args, kwargs = self.arguments.fresh(change)
            outputs = self.module(*args, **kwargs)
        if self.gradients:
            tensors = tensors_in(outputs)
            given = [one if sign > 0 else -one for one in self.gradients.values()]
            torch.autograd.backward([tensors[place] for place in self.gradients], given)
        return outputs

    def _keep_gradient(self, place: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.gradients[place] = gradient.detach().clone()


Round = list[KeptCall]
"""The calls that a model gets for one batch."""


class StandInStep:
    """Makes the rounds again, each with its backward pass and update if it had them."""

    def __init__(
        self,
        model: nn.Module,
        rounds: list[Round],
        optimizers: Sequence[Optimizer],
        spread: Sequence[KeptCall] = (),
    ) -> None:
        self._model, self._rounds, self._count = model, rounds, 0
        self._spread = spread
        self._optimizers = [one for one in optimizers if not _needs_closure(one)]
        calls = [call for one in (spread, *rounds) for call in one]
        modes = {(call.module, tuple(call.training)) for call in calls}
        self._switches_modes = len(modes) > len({call.module for call in calls})
        for call in calls:
            call.set_modes()

    def __call__(self) -> list[Any]:
        # The same gradients for ever would drive the weights to infinity.
        sign = -1 if self._count // STEPS % 2 else 1
        self._count += 1
        return [self._run(calls, sign) for calls in self._rounds]

    def run_widely(self) -> None:
        """Calls from all over the job, to calibrate on and to judge quality by."""
        for calls in [[one] for one in self._spread] or self._rounds:
            self._run(calls, 1)

    def _run(self, calls: Round, sign: int) -> list[Any]:
        trains = any(call.gradients for call in calls)
        holders: Sequence[Optimizer | nn.Module] = self._optimizers or [self._model]
        for holder in holders if trains else ():
            holder.zero_grad()
        outputs = []
        for call in calls:
            if self._switches_modes:
                call.set_modes()
            outputs.append(call.make_again(sign))
        for optimizer in self._optimizers if trains else ():
            optimizer.step()
        return outputs


def _is_data(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def _own_copy(tensor: Any) -> Tensor:
    with torch.inference_mode(False):
        copy: Tensor = tensor.detach().clone()
        return copy.requires_grad_(tensor.requires_grad)


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
