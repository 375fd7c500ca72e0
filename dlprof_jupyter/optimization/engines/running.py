"""Runs one program on the parts of a call."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dlprof_jupyter.capture.engine_calls import engine_call
from dlprof_jupyter.optimization.engines.calls import Parts
from dlprof_jupyter.optimization.engines.engine import Loading, Session
from dlprof_jupyter.optimization.engines.padding import Group, groups_of
from dlprof_jupyter.optimization.engines.program import STATIC_FILE, Program
from dlprof_jupyter.optimization.engines.recipe import Recipe
from dlprof_jupyter.optimization.engines.sizes import Fit
from dlprof_jupyter.optimization.engines.staging import Staged, is_worth_staging
from dlprof_jupyter.optimization.engines.static_cache import Step
from dlprof_jupyter.threads import openmp
from dlprof_jupyter.torch_compat.call_context import has_profiler

_MOST_STAGED = 64


class Process:
    """A forked child has none of the threads that an engine would wait for."""

    has_run_an_engine = has_lost_its_threads = False


def _note_fork() -> None:
    Process.has_lost_its_threads = Process.has_run_an_engine


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class LoadedProgram:
    """It loads what it needs when a call first needs it, for torch's number of threads."""

    def __init__(self, program: Program, recipe: Recipe, name: str = "") -> None:
        self.program, self.recipe = program, recipe
        self.fit = lru_cache(256)(program.interface.sizes.checker())
        self._name = f"{recipe.engine.name}::{name}"
        self._types = [getattr(torch, one) for one in program.interface.output_types]
        self._sessions: dict[tuple[int, ...] | None, Session] = {}
        self._staged: dict[tuple[tuple[int, ...], int], Staged] = {}
        self._threads = 0
        is_static = recipe.engine.writes_in_place and Path(program.folder, STATIC_FILE).exists()
        self.growing = dict(program.interface.growing if is_static else ())
        self._grown = set(self.growing.values())
        runtime = openmp.runtime() if recipe.engine.reads_onnx else None
        self._rest = runtime.rest if runtime else lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedProgram, (self.program, self.recipe, self._name.partition("::")[2])

    def like(self, program: Program) -> "LoadedProgram":
        """For another way to run the same files, without loading them again."""
        twin = LoadedProgram(program, self.recipe)
        twin._sessions, twin._threads = self._sessions, self._threads
        return twin

    def session(self, fixed: tuple[int, ...] | None) -> Session:
        if (threads := torch.get_num_threads()) != self._threads:
            self._sessions, self._staged, self._threads = {}, {}, threads
        if (session := self._sessions.get(fixed)) is None:
            Process.has_run_an_engine = True
            session = self._sessions[fixed] = self.recipe.engine.load(self._loading(fixed))
        return session

    def run(self, call: Parts, fit: Fit) -> list[Tensor] | None:
        """None if the engine cannot be trusted with these values."""
        if self.growing:
            return self._in_place(call, fit)
        inputs = [one.contiguous() for one in call.tensors]
        padding = self.program.padding
        groups = groups_of(inputs[padding.mask]) if padding and len(inputs[0]) > 1 else None
        if padding and groups and (outputs := self._in_groups(inputs, groups, padding.sequences)):
            return outputs
        return self._at_once(inputs + self._counters(call), fit)

    def _counters(self, call: Parts) -> list[Tensor]:
        places = self.program.interface.counters
        return [torch.zeros(call.numbers[place], dtype=torch.int32) for place in places]

    def _in_place(self, call: Parts, fit: Fit) -> list[Tensor] | None:
        given, made = self.growing.keys(), self.growing.values()
        step = Step([call.tensors[place] for place in given], fit.shapes[next(iter(made))])
        inputs = [one.contiguous() for one in _with(call.tensors, given, step.buffers)]
        outputs = [
            torch.empty(shape, dtype=dtype) if place not in self._grown else step.buffers[0]
            for place, (shape, dtype) in enumerate(zip(fit.shapes, self._types, strict=True))
        ]
        inputs += self._counters(call) + step.last_inputs
        self._rest()
        if self._unstaged(inputs, _with(outputs, made, step.buffers), fit) is None:
            return None
        return _with(outputs, made, step.results())

    def _at_once(self, inputs: list[Tensor], fit: Fit) -> list[Tensor] | None:
        outputs = [
            torch.empty(shape, dtype=dtype)
            for shape, dtype in zip(fit.shapes, self._types, strict=True)
        ]
        # torch's idle threads would spin on the cores that the engine needs.
        self._rest()
        # Taken out while it runs, so that another thread makes its own.
        key = (fit.symbols, torch.get_num_threads())
        if has_profiler() or (staged := self._staged.pop(key, None)) is None:
            return self._unstaged(inputs, outputs, fit)
        is_fine = staged.run(inputs, outputs)
        self._staged[key] = staged
        return outputs if is_fine else None

    def _unstaged(
        self, inputs: list[Tensor], outputs: list[Tensor], fit: Fit
    ) -> list[Tensor] | None:
        fixed = fit.symbols if fit.symbols in self.program.fixed else None
        session, faults = self.session(fixed), torch.empty(1, dtype=torch.float32)
        run = session.bound(inputs, [*outputs, faults])
        if has_profiler():
            with engine_call(
                self._name, partial(self._operator_times, inputs, [*outputs, faults], fixed)
            ):
                run()
        else:
            run()
            has_room = len(self._staged) < _MOST_STAGED and not self.growing
            if has_room and is_worth_staging([*inputs, *outputs]):
                self._staged[fit.symbols, self._threads] = Staged(session, inputs, outputs)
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

    def _loading(self, fixed: tuple[int, ...] | None) -> Loading:
        folder, interface, shapes = Path(self.program.folder), self.program.interface, None
        if fixed:
            sizes = interface.sizes.input_sizes(fixed)
            given = len(interface.inputs) - len(interface.counters)
            left = iter(sizes)
            shapes = [list(islice(left, rank)) for rank in interface.input_ranks[:given]]
            numbers = list(left)
            shapes += [[numbers[place]] for place in interface.counters]
        return Loading(
            folder, interface, self.recipe.precision, self._threads, shapes, bool(self.growing)
        )

    def _operator_times(
        self, inputs: list[Tensor], outputs: list[Tensor], fixed: tuple[int, ...] | None
    ) -> dict[str, float]:
        # The profile then has the call without its parts.
        with suppress(Exception):
            # A static cache gets the rows that it has already.
            spare = [
                one if place in self._grown else torch.empty_like(one)
                for place, one in enumerate(outputs)
            ]
            return self.recipe.engine.operator_times(self._loading(fixed), inputs, spare)
        return {}


def _with(tensors: list[Tensor], places: Iterable[int], others: list[Tensor]) -> list[Tensor]:
    changed = list(tensors)
    for place, one in zip(places, others, strict=True):
        changed[place] = one
    return changed
