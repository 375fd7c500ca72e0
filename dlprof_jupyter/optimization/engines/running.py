"""Runs one program on the parts of a call."""

import copy
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from dlprof_jupyter.capture.engine_calls import engine_call
from dlprof_jupyter.optimization.engines.calls import Parts
from dlprof_jupyter.optimization.engines.engine import Loading, Session
from dlprof_jupyter.optimization.engines.padding import Group, groups_of
from dlprof_jupyter.optimization.engines.program import Program
from dlprof_jupyter.optimization.engines.recipe import Recipe
from dlprof_jupyter.optimization.engines.sizes import Fit
from dlprof_jupyter.threads import openmp
from dlprof_jupyter.torch_compat.call_context import has_profiler


class LoadedProgram:
    """It loads what it needs when a call first needs it, for torch's number of threads."""

    def __init__(self, program: Program, recipe: Recipe, name: str = "") -> None:
        self.program, self._recipe = program, recipe
        self.fit = lru_cache(256)(program.interface.sizes.checker())
        self._name = f"{recipe.engine.name}::{name}"
        self._types = [getattr(torch, one) for one in program.interface.output_types]
        self._sessions: dict[tuple[int, ...] | None, Session] = {}
        self._threads = 0
        runtime = openmp.runtime() if recipe.engine.reads_onnx else None
        self._rest = runtime.rest if runtime else lambda: None

    def like(self, program: Program) -> "LoadedProgram":
        """For another way to run the same files, without loading them again."""
        twin = copy.copy(self)
        twin.program = program
        return twin

    def run(self, call: Parts, fit: Fit) -> list[Tensor] | None:
        """None if the engine cannot be trusted with these values."""
        inputs = [one.contiguous() for one in call.tensors]
        padding = self.program.padding
        if padding and len(inputs[0]) > 1 and (groups := groups_of(inputs[padding.mask])):
            if (outputs := self._in_groups(inputs, groups, padding.sequences)) is not None:
                return outputs
        for place in self.program.interface.counters:
            inputs.append(torch.zeros(call.numbers[place], dtype=torch.int32))
        return self._at_once(inputs, fit)

    def _at_once(self, inputs: list[Tensor], fit: Fit) -> list[Tensor] | None:
        if (threads := torch.get_num_threads()) != self._threads:
            self._sessions, self._threads = {}, threads
        fixed = fit.symbols if fit.symbols in self.program.fixed else None
        if (session := self._sessions.get(fixed)) is None:
            loading = self._loading(inputs if fixed else None)
            session = self._sessions[fixed] = self._recipe.engine.load(loading)
        shapes = zip(fit.shapes, self._types, strict=True)
        outputs = [torch.empty(shape, dtype=dtype) for shape, dtype in shapes]
        outputs.append(torch.empty(1, dtype=torch.float32))
        # torch's idle threads would spin on the cores that the engine needs.
        self._rest()
        if has_profiler():
            with engine_call(self._name, partial(self._operator_times, inputs, bool(fixed))):
                *outputs, faults = session.run(inputs, outputs)
        else:
            *outputs, faults = session.run(inputs, outputs)
        return None if faults.item() else outputs

    def _in_groups(
        self, inputs: list[Tensor], groups: list[Group], sequences: list[int]
    ) -> list[Tensor] | None:
        whole: list[Tensor] = []
        for rows, length in groups:
            chosen = torch.from_numpy(rows)
            parts = [
                (one[:, :length] if place in sequences else one).index_select(0, chosen)
                for place, one in enumerate(inputs)
            ]
            fit = self.fit(tuple(size for one in parts for size in one.shape))
            if fit is None or (outputs := self._at_once(parts, fit)) is None:
                return None
            whole = whole or [one.new_empty((len(inputs[0]), *one.shape[1:])) for one in outputs]
            for target, one in zip(whole, outputs, strict=True):
                target.index_copy_(0, chosen, one)
        return whole

    def _loading(self, inputs: list[Tensor] | None) -> Loading:
        shapes = inputs and [one.shape for one in inputs]
        folder, interface = Path(self.program.folder), self.program.interface
        return Loading(folder, interface, self._recipe.precision, self._threads, shapes)

    def _operator_times(self, inputs: list[Tensor], is_fixed: bool) -> dict[str, float]:
        # The profile then has the call without its parts.
        with suppress(Exception):
            loading = self._loading(inputs if is_fixed else None)
            return self._recipe.engine.operator_times(loading, inputs)
        return {}
