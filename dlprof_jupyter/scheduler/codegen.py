"""Writes a schedule as straight-line Python: one function for each pool in each stage."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from dlprof_jupyter.scheduler import policy
from dlprof_jupyter.scheduler.effects import operator_nodes
from dlprof_jupyter.scheduler.planning import Schedule, Slot, Stage, TimedOperator
from dlprof_jupyter.torch_compat.graphs import constant_of
from dlprof_jupyter.torch_compat.operators import OpOverload, TensorMethods, native_function

Lane = Callable[[list[Any], list[Any], list[BaseException]], None]
"""Takes the values that lanes share, the stage's locks, and the errors so far."""

# Bindings that take the same arguments as the overload, and parse them several times faster.
_FUNCTIONS = (
    "addmm.default bmm.default cat.default convolution.default detach.default mm.default "
    "permute.default relu.default select.int sigmoid.default sum.dim_IntList t.default "
    "tanh.default transpose.int unsqueeze.default"
)
_METHODS = "add.Tensor copy_.default div.Tensor expand.default mul.Tensor sub.Tensor view.default"
_BINDINGS = {
    f"aten.{name}": (getattr(owner, name.partition(".")[0]))
    for owner, names in ((torch, _FUNCTIONS), (TensorMethods, _METHODS))
    for name in names.split()
}
_ATEN = torch.ops.aten
_RELUS = (functional.relu, torch.relu, _ATEN.relu.default)
_NEW_MEMORY = (
    *(functional.linear, functional.conv1d, functional.conv2d, functional.conv3d),
    *(functional.batch_norm, _ATEN.addmm.default, _ATEN.mm.default, _ATEN.convolution.default),
)
# A waiting lane looks up this often, so a failure elsewhere can never leave it stuck.
_WAIT = "while not locks[{}].acquire(True, 0.02):\n        if errors: return"


@dataclass(frozen=True)
class StageCode:
    lanes: list[Lane | None]
    locks: int
    finished_with: list[int]
    """Shared values to drop afterwards."""


@dataclass(frozen=True)
class PassCode:
    stages: list[StageCode]
    blanks: list[None]
    """Room for the shared values, after the inputs."""
    outputs: Callable[[list[Any]], Any]


def generate(
    module: fx.GraphModule,
    operators: Sequence[TimedOperator],
    schedule: Schedule,
    use_threads: Callable[[int], None],
) -> PassCode:
    return _Writer(module, operators, schedule, use_threads).code()


class _Writer:
    def __init__(
        self,
        module: fx.GraphModule,
        operators: Sequence[TimedOperator],
        schedule: Schedule,
        use_threads: Callable[[int], None],
    ) -> None:
        self._module, self._operators, self._stages = module, operators, schedule.stages
        self._nodes = operator_nodes(module)
        self._globals: dict[str, Any] = {"use_threads": use_threads}
        self._where = {
            self._nodes[slot.operator]: (number, pool, place)
            for number, stage in enumerate(self._stages)
            for pool, slots in enumerate(stage)
            for place, slot in enumerate(slots)
        }
        self._output = module.graph.output_node()
        self._where[self._output] = (len(self._stages), 0, 0)
        inputs = module.graph.find_nodes(op="placeholder")
        crossing = [
            node
            for node in self._nodes
            if any(self._where[user][:2] != self._where[node][:2] for user in node.users)
        ]
        self._shared = {node: index for index, node in enumerate([*inputs, *crossing])}
        self._blanks = [None] * len(crossing)
        self._names = {node: f"v{index}" for index, node in enumerate(self._nodes)}
        self._names |= {node: f"shared[{index}]" for node, index in self._shared.items()}
        self._drop_after: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        self._drop_after_stage: dict[int, list[int]] = defaultdict(list)
        for node in self._names:
            self._plan_drop(node)

    def code(self) -> PassCode:
        stages = [self._stage(number, stage) for number, stage in enumerate(self._stages)]
        outputs = self._function("shared", [f"return {self._text(self._output.args[0])}"])
        return PassCode(stages, self._blanks, outputs)

    def _plan_drop(self, node: fx.Node) -> None:
        if not node.users:
            self._drop_after[node].append(node)
            return
        last = max(node.users, key=self._where.__getitem__)
        stage, pool, _ = self._where[last]
        if all(self._where[u][0] < stage or self._where[u][1] == pool for u in node.users):
            self._drop_after[last].append(node)
        else:
            self._drop_after_stage[stage].append(self._shared[node])

    def _stage(self, number: int, stage: Stage) -> StageCode:
        waits: dict[int, list[int]] = defaultdict(list)
        signals: dict[int, list[int]] = defaultdict(list)
        locks = 0
        for pool, slots in enumerate(stage):
            # A lane runs in order, so one wait covers everything before it in the other lane.
            seen = [-1] * len(stage)
            for slot in slots:
                needed = (self._where[self._nodes[n]] for n in self._operators[slot.operator].after)
                for its_stage, other, place in sorted(needed, reverse=True):
                    if its_stage == number and other != pool and place > seen[other]:
                        seen[other] = place
                        waits[slot.operator].append(locks)
                        signals[stage[other][place].operator].append(locks)
                        locks += 1
        lanes = [self._lane(slots, waits, signals) if slots else None for slots in stage]
        return StageCode(lanes, locks, self._drop_after_stage[number])

    def _lane(
        self, slots: list[Slot], waits: dict[int, list[int]], signals: dict[int, list[int]]
    ) -> Lane:
        lines, threads = [], None
        for slot in slots:
            node = self._nodes[slot.operator]
            is_tiny = max(self._operators[slot.operator].times.values()) < policy.IN_PYTHON.tiny
            lines += [_WAIT.format(lock) for lock in waits[slot.operator]]
            if not is_tiny:
                lines.append("if errors: return")
            if threads is None or (slot.threads != threads and not is_tiny):
                threads = slot.threads
                lines.append(f"use_threads({threads})")
            lines.append(f"{self._names[node]} = {self._call(node)}")
            lines += [f"locks[{lock}].release()" for lock in signals[slot.operator]]
            lines += [f"{self._names[done]} = None" for done in self._drop_after[node]]
        lane: Lane = self._function("shared, locks, errors", lines)
        return lane

    def _call(self, node: fx.Node) -> str:
        arguments = [self._text(one) for one in node.args]
        if _may_reuse_its_input(node):
            return f"{arguments[0]}.relu_()"
        arguments += [f"{name}={self._text(one)}" for name, one in node.kwargs.items()]
        target: Any = node.target
        if node.op == "call_method":
            return f"{arguments[0]}.{target}({', '.join(arguments[1:])})"
        if isinstance(target, OpOverload):
            first = node.args[0] if node.args else None
            # Tracing may leave a number where the schema has a tensor, which a method cannot take.
            on_tensor = isinstance(first, list) or (
                isinstance(first, fx.Node) and isinstance(first.meta.get("val"), torch.Tensor)
            )
            if on_tensor and str(target) in _BINDINGS:
                target = _BINDINGS[str(target)]
            elif target.namespace == "aten":
                target = native_function(target)
        return f"{self._constant(target)}({', '.join(arguments)})"

    def _text(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self._names.get(value) or self._constant(constant_of(self._module, value))
        if isinstance(value, slice):
            return f"slice(*{self._text((value.start, value.stop, value.step))})"
        if isinstance(value, dict):
            return f"dict({self._text(list(value.items()))})"
        if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            items = "".join(f"{self._text(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        return self._constant(value)

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._globals)}"
        self._globals[name] = value
        return name

    def _function(self, parameters: str, lines: list[str]) -> Any:
        source = "\n    ".join([f"def lane({parameters}):", *lines])
        exec(compile(source, "<dlprof schedule>", "exec"), self._globals)
        return self._globals["lane"]


def _may_reuse_its_input(node: fx.Node) -> bool:
    """AOT autograd undoes even the user's own `inplace=True`, which costs fresh pages."""
    source = node.args[0] if node.target in _RELUS and node.args else None
    return isinstance(source, fx.Node) and source.target in _NEW_MEMORY and len(source.users) == 1
