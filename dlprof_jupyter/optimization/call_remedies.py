"""Remedies around the model's outermost calls, and around the whole process."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from dlprof_jupyter.machine.allocator import is_glibc, keep_memory, keeps_memory
from dlprof_jupyter.optimization.subject import Changes, NotApplicable, StandIn, Subject
from dlprof_jupyter.optimization.survey import Survey, is_free_leaf

_WIDE_ENOUGH = 1.4


class Surrounded(StandIn):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.inner = vars(module).get("forward")
        self.in_bf16 = self.without_graph = self.detaches_inputs = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.detaches_inputs:
            args, kwargs = tree_map(lambda v: v.detach() if is_free_leaf(v) else v, (args, kwargs))
        forward = self.inner or self.__wrapped__
        # A model that is put back into training gets its gradients again.
        records = torch.is_grad_enabled() and (self.module.training or not self.without_graph)
        with torch.set_grad_enabled(records):
            if not self.in_bf16:
                return forward(*args, **kwargs)
            with torch.autocast("cpu", torch.bfloat16):
                outputs = forward(*args, **kwargs)
        return tree_map_only(Tensor, _widened, outputs)


class Compiled:
    """Compiles a module where it stands. Unlike torch's own wrapper, it can be copied."""

    def __init__(self, module: nn.Module, backend: str) -> None:
        self._settings = (module, backend)

        def call(*args: Any, **kwargs: Any) -> Any:
            return module._call_impl(*args, **kwargs)

        # Inductor then draws the random numbers that eager code would, so results can be compared.
        options: Any = {"fallback_random": True} if backend == "inductor" else None
        self._call = torch.compile(call, backend=backend, options=options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, self._settings


def plan_allocator(*_: Any) -> bool:
    if not is_glibc():
        raise NotApplicable("these settings are glibc's, and this system has another C library")
    if keeps_memory():
        raise NotApplicable("this process keeps its memory already")
    return True


def allocator(*_: Any) -> None:
    keep_memory()


def plan_cut_backward(subject: Subject, survey: Survey) -> dict[str, list[str]]:
    if not survey.runs_backward:
        in_eval = [path for path in survey.entries if not subject.module(path).training]
        if survey.records_graph and in_eval:
            return {"no_grad": in_eval}
        raise NotApplicable(
            "the step has no backward pass, nor a model in eval mode under autograd"
        )
    if not survey.trained:
        raise NotApplicable("no optimizer steps, so every gradient may be wanted")
    named = subject.model.named_parameters()
    plan = {
        "freeze": [n for n, one in named if one.requires_grad and n not in survey.trained],
        "detach_inputs": survey.entries * survey.inputs_need_gradient,
    }
    if not any(plan.values()):
        raise NotApplicable("every gradient that is computed goes to an optimizer")
    return {part: names for part, names in plan.items() if names}


def cut_backward(subject: Subject, plan: dict[str, list[str]], changes: Changes) -> None:
    for name in plan.get("freeze", ()):
        parameter = subject.model.get_parameter(name)
        changes.callback(parameter.requires_grad_, parameter.requires_grad)
        parameter.requires_grad_(False)
    _surround("without_graph", subject, plan.get("no_grad", []), changes)
    _surround("detaches_inputs", subject, plan.get("detach_inputs", []), changes)


def plan_bf16(subject: Subject, survey: Survey) -> list[str]:
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        raise NotApplicable("this processor has no bf16 instructions")
    return plan_compile(subject, survey)


def bf16(subject: Subject, paths: list[str], changes: Changes) -> None:
    _surround("in_bf16", subject, paths, changes)


def plan_compile(_: Subject, survey: Survey) -> list[str]:
    if not survey.entries:
        raise NotApplicable("the step calls none of the model's modules")
    return survey.entries


def plan_scheduler(subject: Subject, survey: Survey) -> list[str]:
    if torch.get_num_threads() < 2:
        raise NotApplicable("there is only one thread to share out")
    if survey.width < _WIDE_ENOUGH:
        raise NotApplicable(f"the graph is nearly a chain (width {survey.width:.2f})")
    return plan_compile(subject, survey)


def compile_with(backend: str, subject: Subject, paths: list[str], changes: Changes) -> None:
    for module in map(subject.module, paths):
        changes.set(module, "_compiled_call_impl", Compiled(module, backend))


def _surround(switch: str, subject: Subject, paths: list[str], changes: Changes) -> None:
    for module in map(subject.module, paths):
        if not isinstance(stand_in := vars(module).get("forward"), Surrounded):
            changes.set(module, "forward", stand_in := Surrounded(module))
        changes.set(stand_in, switch, True)


def _widened(tensor: Tensor) -> Tensor:
    """So that the loss is computed in float32."""
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
