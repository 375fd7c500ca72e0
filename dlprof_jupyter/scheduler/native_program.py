"""Describes a graph of ATen operators to the native executor, for one set of sizes."""

import operator
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from dlprof_jupyter.native.loading import library
from dlprof_jupyter.scheduler.effects import NUMBERS, Effects, operator_nodes
from dlprof_jupyter.torch_compat.graphs import constant_of, symbols_in
from dlprof_jupyter.torch_compat.operators import (
    OpOverload,
    aten_schemas,
    name_of,
    overload_of,
    schema_of,
)
from dlprof_jupyter.torch_compat.trees import tensors_in

NO_SLOT = -1
_TUNED = ("mm", "addmm", "bmm", "convolution", "convolution_backward")
_ENUMS: dict[Any, int] = {
    torch.strided: 0,
    torch.sparse_coo: 1,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}


class Unsupported(Exception):
    """Why the graph needs Python."""


class Kind(IntEnum):
    CONSTANT = 0
    DEFAULT = 1
    TENSOR = 2
    TENSORS = 3


class Step(NamedTuple):
    """Without a name it does nothing: its value is known, or is a part of another's."""

    name: str = ""
    arguments: tuple[tuple[int, Any], ...] = ()
    results: Sequence[int] = ()
    reuses: tuple[tuple[str, int], ...] = ()
    """Overloads that write over the tensor in a slot, for when nothing else holds that."""


class Program:
    """The first slots hold the inputs that are tensors, and then `constants`."""

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], effects: Sequence[Effects], native: Any
    ) -> None:
        given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        fixed = {node: constant_of(module, node) for node in module.graph.find_nodes(op="get_attr")}
        self._native, self.slot_count = native, 0
        self._numbers = {node: one for node, one in given.items() if one is not Tensor}
        self._symbols = {
            symbol
            for node in self._numbers
            for symbol in symbols_in(node.meta.get("val"))
            if str(symbol) == str(node.meta["val"])
        }
        self.constants = list(fixed.values())
        if not all(isinstance(one, Tensor) for one in self.constants):
            raise Unsupported("it holds an object that is no tensor")
        self._slots: dict[fx.Node, Any] = {
            node: self._new_slot() for node in (*given, *fixed) if node not in self._numbers
        }
        self.steps = list(map(self._step, operator_nodes(module), effects))
        results: Any = module.graph.output_node().args[0]
        self.outputs = [self._slots.get(one, NO_SLOT) for one in results]
        self.other_outputs = {
            place: self._numbers.get(one, one)
            for place, one in enumerate(results)
            if one is not None and one not in self._slots
        }
        if not all(isinstance(one, int) for one in self.outputs):
            raise Unsupported("it returns a list")

    def _new_slot(self) -> int:
        self.slot_count += 1
        return self.slot_count - 1

    def _step(self, node: fx.Node, effects: Effects) -> Step:
        target: Any = node.target
        value, sources = node.meta.get("val"), node.all_input_nodes
        if isinstance(value, (*NUMBERS, torch.SymInt, torch.SymFloat, torch.SymBool)):
            if not (self._numbers.keys() >= {*sources} or symbols_in(value) <= self._symbols):
                raise Unsupported(f"{node.name} is a number that depends on a tensor")
            self._numbers[node] = effects.number
            return Step()
        if target is operator.getitem and isinstance(self._slots.get(sources[0]), list):
            self._slots[node] = self._slots[sources[0]][node.args[1]]
            return Step()
        if not isinstance(target, OpOverload):
            raise Unsupported(f"{getattr(target, '__name__', target)} is no ATen operator")
        results: list[int] = []

        def slots_for(part: Any) -> Any:
            if isinstance(part, list | tuple):
                return [slots_for(one) for one in part]
            if not (part is None or isinstance(part, Tensor)):
                raise Unsupported(f"{node.name} gives a {type(part).__name__}")
            results.append(self._new_slot())
            return results[-1]

        self._slots[node] = slots_for(value)
        arguments = tuple(self._arguments(node))
        return Step(_best_name(node), arguments, results, tuple(self._reuses(node)))

    def _arguments(self, node: fx.Node) -> Iterator[tuple[int, Any]]:
        for place, parameter in enumerate(schema_of(node.target).arguments):
            if place >= len(node.args) and parameter.name not in node.kwargs:
                yield Kind.DEFAULT.value, None
                continue
            value: Any = node.args[place] if place < len(node.args) else node.kwargs[parameter.name]
            if isinstance(value, fx.Node) and isinstance(self._slots.get(value), int):
                yield Kind.TENSOR.value, (self._slots[value],)
            elif isinstance(value, list | tuple) and "Tensor" in str(parameter.type):
                if not all(one is None or one in self._slots for one in value):
                    raise Unsupported(f"{node.name} takes a list of tensors and numbers")
                yield Kind.TENSORS.value, tuple(self._slots.get(one, NO_SLOT) for one in value)
            else:
                constant = self._constant(value)
                if isinstance(constant, int) and "List" in str(parameter.type):
                    constant = (constant,) * (parameter.N or 1)
                yield Kind.CONSTANT.value, constant

    def _constant(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._constant, value))
        if isinstance(value, torch.dtype):
            return self._native.type_number(value)
        if value is None or isinstance(value, (*NUMBERS, complex, str, torch.device)):
            return value
        for known in (self._numbers, _ENUMS):
            if value in known:
                return known[value]
        raise Unsupported(f"an operator takes {value}")

    def _reuses(self, node: fx.Node) -> Iterator[tuple[str, int]]:
        target: Any = node.target
        if target.namespace != "aten" or torch.Tag.pointwise not in target.tags:
            return
        for source in node.all_input_nodes:
            if source.op == "call_function" and _lie_alike(source, node):
                names = _overloads_in_place(target, source is node.args[0])
                yield from ((name, self._slots[source]) for name in names[:1])


def _best_name(node: fx.Node) -> str:
    target: Any = node.target
    if (
        target.namespace == "aten"
        and name_of(target) in _TUNED
        and overload_of(target) == "default"
    ):
        tensors = tensors_in([one.meta.get("val") for one in node.all_input_nodes])
        is_plain = all(
            one.dtype is torch.float32 and one.layout is torch.strided for one in tensors
        )
        if is_plain and library("kernels"):
            return f"dlprof_kernels::{name_of(target)}"
    return str(target.name())


def _lie_alike(*nodes: fx.Node) -> bool:
    values: list[Any] = [node.meta.get("val") for node in nodes]
    if not all(isinstance(one, Tensor) and one.layout is torch.strided for one in values):
        return False
    # As text, since comparing symbolic sizes would add guards.
    return len({str((one.dtype, one.shape, one.stride())) for one in values}) == 1


def _overloads_in_place(target: Any, over_the_first: bool) -> list[str]:
    def kinds(schema: Any) -> list[tuple[str, str]]:
        return [(one.name, str(one.type)) for one in schema.arguments]

    name, own, found = name_of(target), kinds(schema_of(target)), []
    for other, extra in ((f"{name}_", 0), (name, 1))[not over_the_first :]:
        for overload, schema in aten_schemas(other).items():
            if len(its := kinds(schema)) != len(own) + extra or its[: len(own)] != own:
                continue
            operator = getattr(getattr(torch.ops.aten, other), overload)
            # A generated overload computes into new memory, and then copies.
            if schema.is_mutable and torch.Tag.generated not in operator.tags:
                found.append(operator.name())
    return found
