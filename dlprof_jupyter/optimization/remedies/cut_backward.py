"""Leaves out gradients that no optimizer uses. Other code may want them, so it needs consent."""

import gc
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dlprof_jupyter.optimization.changes import Call, Changes, Depth, Handler
from dlprof_jupyter.optimization.remedy import NotApplicable, Remedy, Stage, some
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey, is_free_leaf
from dlprof_jupyter.torch_compat.eager import is_traced
from dlprof_jupyter.torch_compat.trees import tree_leaves, tree_map


class CutBackward(Remedy):
    name = "cut_backward"
    summary = "Gradients that no optimizer uses are no longer computed."
    stage = Stage.GRADIENTS
    side_effect = (
        "Gradients that no optimizer uses would be gone, also for gradient clipping and for code "
        "that reads them."
    )

    def plan(self, subject: Subject, survey: Survey) -> dict[str, list[str]]:
        if not survey.runs_backward:
            in_eval = [path for path in survey.entries if not subject.module(path).training]
            if survey.records_graph and in_eval:
                return {"no_grad": in_eval}
            raise NotApplicable(
                "the step has no backward pass, nor a model in eval mode under autograd"
            )
        some(survey.steps_optimizer, "no optimizer steps, so every gradient may be wanted")
        # Another optimizer may step only now and then, as a GAN's generator does.
        wanted, named = _optimized(), subject.model.named_parameters()
        plan = {
            "freeze": [name for name, one in named if one.requires_grad and id(one) not in wanted],
            "detach_inputs": survey.entries if survey.inputs_need_gradient else [],
        }
        plan = {part: names for part, names in plan.items() if names}
        return some(plan, "every gradient that is computed goes to an optimizer")

    def everything(self, subject: Subject) -> dict[str, list[str]]:
        return {"freeze": [name for name, _ in subject.model.named_parameters()]}

    def in_code(self, subject: Subject, settings: Any) -> Any:
        return settings is True or {k: paths == [""] or paths for k, paths in settings.items()}

    def artifact(self, subject: Subject, settings: dict[str, Any]) -> dict[str, list[str]]:
        return {part: [""] if paths is True else paths for part, paths in settings.items()}

    def apply(self, subject: Subject, artifact: dict[str, list[str]], changes: Changes) -> None:
        _optimizers()
        idle = set(map(subject.model.get_parameter, artifact.get("freeze", ())))
        for module in subject.model.modules():
            # Around each of them, since the user may call any.
            if own := [one for one in module.parameters() if one in idle]:
                changes.handle(module, _Frozen, self.name, (own, subject.model))
        for part, kind in (("no_grad", _WithoutGraph), ("detach_inputs", _DetachedInputs)):
            for path in artifact.get(part, ()):
                changes.handle(subject.module(path), kind, self.name)


class _Frozen(Handler):
    """Parameters stop requiring a gradient only while their module runs."""

    depth = Depth.AROUND

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as frozen:
            own, model = self.options[CutBackward.name]
            if not is_traced() and torch.is_grad_enabled():
                own = [one for one in own if one.requires_grad]
                if own and _is_trained(model, wanted := _optimized()):
                    for parameter in (one for one in own if id(one) not in wanted):
                        frozen.callback(parameter.requires_grad_, True)
                        parameter.requires_grad_(False)
            return proceed(*args, **kwargs)


class _WithoutGraph(Handler):
    depth = Depth.AROUND

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or self.module.training or _is_trained(self.module, _optimized()):
            return proceed(*args, **kwargs)
        inputs = (one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor))
        is_wanted = any(one.requires_grad for one in inputs)
        with torch.set_grad_enabled(is_wanted and torch.is_grad_enabled()):
            return proceed(*args, **kwargs)


class _DetachedInputs(Handler):
    depth = Depth.AROUND

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        def detached(value: Any) -> Any:
            return value.detach() if is_free_leaf(value) and id(value) not in wanted else value

        if not is_traced() and self.module.training:
            wanted = _optimized()
            args, kwargs = tree_map(detached, (args, kwargs))
        return proceed(*args, **kwargs)


def _is_trained(model: nn.Module, wanted: set[int]) -> bool:
    return not wanted.isdisjoint(map(id, model.parameters()))


def _optimized() -> set[int]:
    groups = (group for one in _optimizers() for group in getattr(one, "param_groups", ()))
    return {key for group in groups for key in map(id, group["params"])}


@cache
def _optimizers() -> "WeakSet[Optimizer]":
    """All that are alive. A new one must be known before its first backward pass."""
    known = WeakSet(one for one in gc.get_objects() if issubclass(type(one), Optimizer))

    def noting(method: Any) -> Any:
        @wraps(method)
        def noted(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            known.add(optimizer)
            return method(optimizer, *args, **kwargs)

        return noted

    for name in ("add_param_group", "__setstate__"):
        setattr(Optimizer, name, noting(getattr(Optimizer, name)))
    return known
