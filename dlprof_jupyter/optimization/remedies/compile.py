"""`torch.compile`, on the modules where they stand."""

import math
import warnings
from collections.abc import Collection
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dlprof_jupyter.optimization.changes import Call, Changes, Depth, Handler
from dlprof_jupyter.optimization.layers.guards import needs_gradient
from dlprof_jupyter.optimization.remedy import Footprint, Remedy, RemedyGaveUp, Stage, some
from dlprof_jupyter.optimization.repeated_blocks import grouped, repeated_blocks
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares
from dlprof_jupyter.torch_compat import module_calls
from dlprof_jupyter.torch_compat.call_context import is_watched
from dlprof_jupyter.torch_compat.compiling import asks_for_another_try, backend_named
from dlprof_jupyter.torch_compat.trees import tree_leaves

_Settings = list[str] | dict[str, list[str]] | str
"""The modules to compile; under "no_grad", only for calls that need no gradient."""
_ALL_CALLS = "with_autograd"
"""Stands for the whole model, in every call."""


class Compile(Remedy):
    name = "compile"
    summary = "Calls run under torch.compile."
    stage = Stage.GRAPH
    saves = Shares(norms_and_pooling=0.5, other=0.5)
    # A compiler reads the modules' own code.
    excludes = (Stage.LAYERS, Stage.ENGINE, Stage.GRAPH)
    stacks_on: ClassVar[Collection[str]] = ("onednn_linear", "prepack", "split_linear", "int8")
    outdone_by: ClassVar[str | None] = "inductor"
    taints_process = sets_up_in_calls = True
    side_effect = (
        "Under autograd a compiled model has no second derivative, and no gradient of one of its "
        "outputs with respect to another."
    )
    backend: ClassVar[str] = "inductor"
    takes_blocks: ClassVar[bool] = True

    def plan(self, subject: Subject, survey: Survey) -> _Settings:
        paths = some(survey.entries, "the step calls none of the model's modules")
        if self.takes_blocks:
            paths = [block for path in paths for block in repeated_blocks(subject, path) or [path]]
        return paths if survey.records_graph else {"no_grad": paths}

    def everything(self, subject: Subject) -> _Settings:
        return {"no_grad": [""]}

    def in_code(self, subject: Subject, settings: _Settings) -> Any:
        return _ALL_CALLS if settings == [""] else super().in_code(subject, settings)

    def artifact(self, subject: Subject, settings: _Settings) -> _Settings:
        if isinstance(settings, str) and settings != _ALL_CALLS:
            raise ValueError(f"the only word is {_ALL_CALLS!r}")
        return [""] if settings == _ALL_CALLS else settings

    def needs_consent(self, settings: _Settings) -> bool:
        return not isinstance(settings, dict)

    def apply(self, subject: Subject, artifact: _Settings, changes: Changes) -> None:
        paths = artifact.get("no_grad", []) if isinstance(artifact, dict) else artifact
        for alike in grouped(map(subject.module, paths)):
            option = (_Compiler(alike, self.backend), self.needs_consent(artifact))
            for module in alike:
                changes.handle(module, _Compiled, self.name, option)

    def cost(self, before: Footprint, after: Footprint) -> str:
        seconds = max(0.0, after.setup_seconds - before.setup_seconds)
        saved_ms = before.step_ms - after.step_ms
        if saved_ms <= 0:
            return f"Compiling took {seconds:.0f} s."
        steps = math.ceil(1e3 * seconds / saved_ms)
        return f"Compiling took {seconds:.0f} s, won back in {steps:,} steps."


class _Compiled(Handler):
    """Dynamo's own guards cover all but hooks that are added later."""

    depth = Depth.COMPILED

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._hooks, self._checked_at = self._all_hooks(), -1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_checked_at": -1}

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        *_, (compiler, under_autograd) = self.options.values()
        if is_watched() or self._has_new_hooks():
            return proceed(*args, **kwargs)
        if not under_autograd and torch.is_grad_enabled():
            inputs = (one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor))
            if needs_gradient(*inputs, *self.module.parameters()):
                return proceed(*args, **kwargs)
        return compiler.call(self.module, *args, **kwargs)

    def _has_new_hooks(self) -> bool:
        if (registered := module_calls.hooks_ever_registered()) != self._checked_at:
            if self._all_hooks() - self._hooks:
                return True
            self._checked_at = registered
        return module_calls.has_global_hooks()

    def _all_hooks(self) -> set[int]:
        return {key for one in self.module.modules() for key in module_calls.hook_ids(one)}


class _Compiler:
    """Modules that are alike share one, so that what is compiled for the first serves them all."""

    def __init__(self, modules: list[nn.Module], backend: str) -> None:
        self._modules, self._backend = modules, backend

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiler, (self._modules, self._backend)

    @cached_property
    def call(self) -> Call:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return module_calls.own_call(module)(*args, **kwargs)

        # Dynamo gives up on a piece of code after a few variants, so each kind gets its own.
        call.__code__ = call.__code__.replace()
        modules = nn.ModuleList(self._modules)
        return torch.compile(call, backend=partial(_compile_graph, modules, self._backend))


def _compile_graph(module: nn.Module, backend: str, graph: Any, inputs: Any) -> Any:
    if backend != "dlprof":
        # Registering its operators takes a while, and is of use only here.
        from dlprof_jupyter.optimization.layers.linear_in_graphs import keep_linear_remedies

        keep_linear_remedies(module, graph, inputs)
    # Inductor then draws the random numbers that eager code would.
    options = {"config_patches": {"fallback_random": True}} if backend == "inductor" else {}
    try:
        return backend_named(backend)(graph, inputs, **options)
    except Exception as error:
        if asks_for_another_try(error):
            raise
        message = f"A part of the model runs as it is, because compiling it failed: {error}"
        warnings.warn(message, RemedyGaveUp, stacklevel=1)
        return graph.forward
