"""Runs whole plans in C++, without Python's lock."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx

from dlprof_jupyter.machine.affinity import allowed_cpus
from dlprof_jupyter.machine.topology import read_topology
from dlprof_jupyter.native.loading import library, obstacle
from dlprof_jupyter.scheduler import policy
from dlprof_jupyter.scheduler.effects import Effects
from dlprof_jupyter.scheduler.executors import Run
from dlprof_jupyter.scheduler.native_program import Program, Unsupported
from dlprof_jupyter.scheduler.planning import Schedule, TimedOperator
from dlprof_jupyter.scheduler.policy import Variant
from dlprof_jupyter.torch_compat.operators import native_function


class NativeExecutor:
    """In `inputs`, the class `Tensor` stands for each tensor. Raises Unsupported."""

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], effects: Sequence[Effects]
    ) -> None:
        if (found := library("executor")) is None:
            raise Unsupported(obstacle("executor"))
        self._native, self._functions = native, _ = found
        self._module, self.costs = module, policy.IN_NATIVE_CODE
        self._numbers = {place: one for place, one in enumerate(inputs) if one is not Tensor}
        program = Program(module, inputs, effects, native)
        self._constants, self._other_outputs = program.constants, program.other_outputs
        self._graph = native.new_graph(program.slot_count, program.outputs)
        weakref.finalize(self, native.delete_graph, self._graph).atexit = False
        self._load, self._run = (native_function(one.default) for one in (native.load, native.run))
        for step in program.steps:
            try:
                native.add_step(self._graph, *step)
            except RuntimeError as error:
                raise Unsupported(f"{step.name} cannot be called from C++") from error

    def timed(self, inputs: list[Any]) -> tuple[Any, list[float]]:
        outputs = self._call(None, inputs)
        return outputs, self._native.milliseconds(self._graph)

    def prepared(
        self, operators: Sequence[TimedOperator], schedule: Schedule, variant: Variant
    ) -> Run:
        siblings = [cpu for core in read_topology().cores for cpu in core.cpus[1:]]
        is_on_team = variant.threads == 1 and not variant.sibling
        plan = self._native.add_plan(
            self._graph, variant.pools, is_on_team, sorted(allowed_cpus()), siblings
        )
        for stage in schedule.stages:
            tasks = [(slot, pool) for pool, slots in enumerate(stage) for slot in slots]
            tasks.sort(key=lambda task: task[0].start_ms)
            places = {slot.operator: place for place, (slot, _) in enumerate(tasks)}
            edges = [
                (places[earlier], place)
                for step, place in places.items()
                for earlier in operators[step].after & places.keys()
            ]
            self._native.add_stage(
                self._graph,
                list(places),
                [pool for _, pool in tasks],
                [slot.threads for slot, _ in tasks],
                [before for before, _ in edges],
                [behind for _, behind in edges],
            )
        return partial(self._call, plan)

    def retire_threads(self) -> None:
        self._native.retire_threads()

    def _call(self, plan: int | None, inputs: list[Any]) -> Any:
        if numbers := self._numbers:
            # A backward pass may belong to an earlier call, with other sizes.
            if any(inputs[place] != number for place, number in numbers.items()):
                return self._module.forward(*inputs)
            inputs[:] = [one for place, one in enumerate(inputs) if place not in numbers]
        self._load(self._graph, inputs + self._constants)
        inputs.clear()
        if (outputs := self._run(self._graph, plan)) is None:
            self._functions.dlprof_raise_interruption()
        for place, value in self._other_outputs.items():
            outputs[place] = value
        return outputs
