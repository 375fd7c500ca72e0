"""Updates all parameters in one call. The optimizer's settings and state stay as they are."""

import weakref
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.optimization.changes import Changes
from dlprof_jupyter.optimization.layers.guards import PLAIN_TYPES
from dlprof_jupyter.optimization.remedy import NotApplicable, Remedy, Stage
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares
from dlprof_jupyter.torch_compat import optimizers
from dlprof_jupyter.torch_compat.call_context import is_watched

_FUSABLE = (Adam, SGD, Adagrad)
_FLOATS = {(dtype, torch.strided, True) for dtype in (torch.float32, torch.float64)}
_kind_of = attrgetter("dtype", "layout", "is_cpu")


class FusedOptimizer(Remedy):
    name = "fused_optimizer"
    summary = "The optimizer updates all parameters in one call, with the state that it has."
    saves = Shares(optimizer=0.65)
    stage = Stage.STEP
    needs_model = False

    def plan(self, subject: Subject, survey: Survey) -> str:
        if (optimizer := subject.optimizer) is None:
            raise NotApplicable("there is no optimizer")
        if optimizers.replaced_gathering(optimizer):
            raise NotApplicable("it is applied already")
        mode, groups = _mode_of(optimizer), optimizer.param_groups
        if not optimizers.takes_torchs_step(optimizer) or any(mode not in one for one in groups):
            raise NotApplicable(f"this {type(optimizer).__name__} has no fused or foreach form")
        if all(group.get("fused") or group[mode] for group in groups):
            raise NotApplicable(f"the optimizer is {mode} already")
        return mode

    def apply(self, subject: Subject, artifact: Any, changes: Changes) -> None:
        if (optimizer := subject.optimizer) is not None:
            changes.callback(optimizers.replace_gathering, optimizer, None)
            _take_over(optimizer)
        elif next(subject.model.parameters(), None) is not None:
            changes.callback(_EveryOptimizerOf(subject.model).close)
        else:
            raise ArgumentError("fused_optimizer needs the optimizer: pass optimizer= or model=.")


class _EveryOptimizerOf:
    """Frameworks make a new optimizer for each run, so each is taken over at its first step."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._is_ours = WeakIdKeyDictionary()
        self._hook = register_optimizer_step_pre_hook(self._meet)
        weakref.finalize(model, self._hook.remove)

    def close(self) -> None:
        self._hook.remove()
        for optimizer in [one for one, is_ours in self._is_ours.items() if is_ours]:
            optimizers.replace_gathering(optimizer, None)

    def _meet(self, optimizer: Optimizer, *_: Any) -> None:
        model = None if is_watched() or optimizer in self._is_ours else self._model()
        if model is not None:
            held = {id(one) for group in optimizer.param_groups for one in group["params"]}
            self._is_ours[optimizer] = any(id(one) in held for one in model.parameters())
            if self._is_ours[optimizer]:
                _take_over(optimizer)


def _take_over(optimizer: Optimizer) -> None:
    if optimizers.takes_torchs_step(optimizer):
        optimizers.replace_gathering(optimizer, _UpdateFirst(optimizer))


def _mode_of(optimizer: Optimizer) -> str:
    return "fused" if isinstance(optimizer, _FUSABLE) else "foreach"


class _UpdateFirst:
    """Updates the parameters that suit the faster form, and leaves the rest to the optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __call__(self, group: dict[str, Any], *lists: Any) -> Any:
        optimizer, mode = self._optimizer, _mode_of(self._optimizer)
        if not is_watched() and _is_ordinary(group, mode):
            ours = [one for one in group["params"] if one.grad is not None]
            theirs: list[Tensor] = []
            if not self._suit(ours, group):
                suits = {one: self._suit([one], group) for one in ours}
                ours, theirs = ([p for p in ours if suits[p] is side] for side in (True, False))
            if ours:
                flags = {"foreach": None, mode: True}
                optimizers.step_group(optimizer, {**group, **flags, "params": ours})
                # Fused kernels forget this, by which autograd refuses a graph of the old weights.
                torch.autograd.graph.increment_version(ours)
                group = {**group, "params": theirs}
        return optimizers.gather(optimizer, group, *lists)

    def _suit(self, parameters: list[Any], group: dict[str, Any]) -> bool:
        """Fused kernels walk through memory, and would pair the wrong elements without a word."""
        states = [self._optimizer.state.get(one) or {} for one in parameters]
        has_momentum = isinstance(self._optimizer, SGD) and group["momentum"]
        # The kernel cannot start the momentum of some parameters while others have theirs.
        if has_momentum and any(state.get("momentum_buffer") is None for state in states):
            return False
        moments = [one for state in states for key, one in state.items() if key != "step"]
        tensors = [*parameters, *(one.grad for one in parameters), *moments]
        if not set(map(type, tensors)).issubset(PLAIN_TYPES):
            return False
        if len(kinds := set(map(_kind_of, tensors))) > 1 or not kinds <= _FLOATS:
            return False
        if all(map(Tensor.is_contiguous, tensors)):
            return True
        is_dense = len(parameters) == 1 and _is_channels_last(parameters[0])
        return is_dense and len(set(map(Tensor.stride, tensors))) == 1


def _is_ordinary(group: dict[str, Any], mode: str) -> bool:
    is_special = any(group.get(key) for key in (mode, "fused", "capturable", "differentiable"))
    has_tensors = any(isinstance(one, Tensor) for one in (*group.values(), *group.get("betas", ())))
    return mode in group and not is_special and not has_tensors


def _is_channels_last(tensor: Tensor) -> bool:
    layouts = (torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=layout) for layout in layouts)
