"""In a worker: exports one form of call of a module, for as many sizes as it can."""

import copy
import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from dlprof_jupyter.optimization.engines import rewrites
from dlprof_jupyter.optimization.engines.calls import (
    NeverExportable,
    NotExportable,
    Outcome,
    Parts,
    digest_of,
    input_names,
    output_names,
    state_among,
)
from dlprof_jupyter.optimization.engines.graph_edits import value_of
from dlprof_jupyter.optimization.engines.program import FAULTS, Interface, Precision
from dlprof_jupyter.optimization.engines.recipe import Recipe
from dlprof_jupyter.optimization.engines.sizes import SizeRules
from dlprof_jupyter.optimization.engines.surroundings import Surroundings
from dlprof_jupyter.optimization.engines.value_checks import add_value_checks
from dlprof_jupyter.optimization.engines.vetted import (
    check_operators,
    counts_from_the_start,
    fed_by,
)
from dlprof_jupyter.torch_compat import exporting
from dlprof_jupyter.torch_compat.module_calls import own_call

OPSET = 20
DEPENDS_ON_VALUES = "sizes or branches in it depend on the values of tensors"
_NARROW = (torch.bfloat16, torch.float16)


class Freedom(Enum):
    """Which sizes may vary, from the most to the least."""

    ALL = auto()
    BATCH = auto()
    NONE = auto()


class Traced(NamedTuple):
    program: ExportedProgram
    interface: Interface


def traced(
    module: nn.Module, examples: Sequence[Parts], freedom: Freedom, recipe: Recipe
) -> Traced:
    """Raises whatever the module or `torch.export` does."""
    for_onnx, call = recipe.engine.reads_onnx, _most_telling(examples, freedom)
    call = call if freedom is Freedom.NONE else _with_two_rows(module, call)
    flat = _Flat(module, call, freedom, for_onnx)
    shapes = tuple(dict.fromkeys(axes, Dim.AUTO) for axes in flat.free_axes)
    with exporting.noting_tests_for_one(), _with_free_lengths(module):
        program = torch.export.export(flat, flat.inputs, dynamic_shapes=(shapes,), strict=False)
    sizes = exporting.SymbolicSizes(program)
    if sizes.depend_on_values():
        raise NeverExportable(DEPENDS_ON_VALUES)
    names = [str(one) for one in program.graph_signature.user_inputs]
    rules = flat.rules(sizes, [value_of(one) for one in program.graph.nodes if one.name in names])
    rewrites.drop_idle_operators(program.graph)
    if for_onnx:
        program = exporting.with_onnx_operators_only(program, OPSET)
    elif any(map(exporting.changes_its_arguments, program.graph.nodes)):
        program = program.run_decompositions({})
    if len(program.graph_signature.output_specs) != len(program.graph_signature.user_outputs):
        raise NotExportable("it overwrites an argument or a buffer")
    rewrites.drop_idle_operators(program.graph)
    rewrites.share_keys_between_heads(program.graph)
    rewrites.compute_only_rows_in_use(program.graph)
    rewrites.merge_small_operators(program.graph)
    if recipe.precision is Precision.BF16 and not for_onnx:
        rewrites.multiply_in_bf16(program.graph)
    fed, is_from_start = fed_by(program.graph, names), counts_from_the_start(program.graph)
    check_operators(program.graph, fed)
    # In compiled code a wrong index would end the process.
    add_value_checks(program.graph, fed, [names[n] for n in flat.fresh_floats], not for_onnx)
    program.graph_module.recompile()
    return Traced(program, flat.interface(rules, is_from_start))


@contextmanager
def _with_free_lengths(module: nn.Module) -> Iterator[None]:
    """Python's own `len(batch)` has to give a number, which would fix the batch size."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)

    forwards = (inspect.unwrap(type(one).forward) for one in module.modules())
    spaces = {id(one.__globals__): one.__globals__ for one in filter(inspect.isfunction, forwards)}
    changed = [one for one in spaces.values() if "len" not in one]
    for space in changed:
        space["len"] = length
    try:
        yield
    finally:
        for space in changed:
            del space["len"]


def _most_telling(examples: Sequence[Parts], freedom: Freedom) -> Parts:
    """The one with the fewest sizes of 1, and among those the most usual."""
    counts = Counter(one.sizes() for one in examples)
    is_fixed = freedom is Freedom.NONE
    return max(examples, key=lambda one: (is_fixed or -one.sizes().count(1), counts[one.sizes()]))


def _with_two_rows(module: nn.Module, call: Parts) -> Parts:
    """torch fixes a size of 1."""
    doubled = [torch.cat([one, one]) if one.shape[:1] == (1,) else one for one in call.tensors]
    try:
        larger = call.with_tensors(doubled)
        Outcome(own_call(module), *larger.made_again())
    except Exception:
        return call
    return larger


class _Flat(nn.Module):
    """Takes and returns only tensors. A counter that changes comes in as the length of one."""

    def __init__(self, module: nn.Module, call: Parts, freedom: Freedom, for_onnx: bool) -> None:
        super().__init__()
        self._narrow = next(
            (one.dtype for one in module.parameters() if one.dtype in _NARROW), None
        )
        # Few of ONNX's operators take 16 bits. Widening changes no weight.
        self._widens = for_onnx and self._narrow is not None
        # torch.export rewrites the attributes of what it traces. The weights need no copy.
        shared = {} if self._widens else {id(one): one for one in Surroundings(module).tensors}
        twin = copy.deepcopy(module, shared)
        self.model, self.training = twin.float() if self._widens else twin, False
        # In an object of its own, because torch.export undoes assignments to a module.
        self._call, self._found = call, _Found()
        args, kwargs = call.made_again()
        self._real = Outcome(own_call(module), args, kwargs)
        after = Parts(args, kwargs)
        counters = zip(call.numbers, after.numbers, strict=False)
        is_free = freedom is Freedom.ALL and len(call.numbers) == len(after.numbers)
        self._counters = sorted({then for then, now in counters if is_free and 1 < then != now})
        self._names = input_names(module, call.form)
        state = state_among(call.form)
        self.fresh_floats = [
            n
            for n, one in enumerate(call.tensors)
            if one.is_floating_point() and not state[n] and "mask" not in self._names[n]
        ]
        counted = (torch.zeros(count, dtype=torch.int32) for count in self._counters)
        self.inputs = (*(one.contiguous() for one in call.tensors), *counted)
        state += [False] * len(self._counters)
        self.free_axes = [
            _free_axes(*pair, freedom) for pair in zip(self.inputs, state, strict=True)
        ]
        # Otherwise each input gets symbols of its own, which is slow to trace for a cache.
        stays = set(map(id, after.tensors))
        self._like = [
            {
                axis: (axis, one.shape[axis], axis and id(one) in stays)
                for axis in axes
                if is_state or not axis
            }
            for one, axes, is_state in zip(call.tensors, self.free_axes, state, strict=False)
        ]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        firsts: dict[Any, Any] = {}
        for one, groups in zip(inputs, self._like, strict=False):
            for axis, group in groups.items():
                size = one.shape[axis]
                exporting.require_equal_sizes(size == firsts.setdefault(group, size))
        given = len(self._call.tensors)
        counters = dict(zip(self._counters, (one.shape[0] for one in inputs[given:]), strict=True))
        numbers = [counters.get(one, one) for one in self._call.numbers]
        tensors = [one.float() if self._is_widened(one) else one for one in inputs[:given]]
        before = _settings_of(self.model)
        outcome = Outcome(own_call(self.model), *self._call.made_again(tensors, numbers))
        if _settings_of(self.model) != before:
            raise NeverExportable("a call may change an attribute")
        if self._widened(outcome.form) != self._widened(self._real.form):
            raise NotExportable("it returns something else when it is traced")
        if not outcome.tensors:
            raise NeverExportable("it computes no tensor")
        if {id(exporting.base_of(one)) for one in outcome.tensors} & {*map(id, self._held(inputs))}:
            raise NeverExportable("it returns a view of an argument or of a weight")
        self._found.numbers, self._found.outcome = numbers, outcome
        pairs = zip(outcome.tensors, self._real.tensors, strict=True)
        outputs = (one.to(real.dtype) if self._is_widened(real) else one for one, real in pairs)
        return (*outputs, torch.zeros(1, dtype=torch.float32) + torch.zeros(1, dtype=torch.float32))

    def _held(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [*inputs, *self.parameters(), *self.buffers()]

    def _is_widened(self, tensor: Tensor) -> bool:
        return self._widens and tensor.dtype in _NARROW

    def _widened(self, form: Any) -> Any:
        if isinstance(form, tuple):
            return tuple(map(self._widened, form))
        return torch.float32 if self._widens and form in _NARROW else form

    def rules(self, sizes: exporting.SymbolicSizes, inputs: list[Tensor]) -> SizeRules:
        outcome, shapes = self._found.outcome, inputs[: len(self._call.tensors)]
        given = [*(size for one in shapes for size in one.shape), *self._found.numbers]
        written = list(map(sizes.written, given))
        rules = SizeRules(
            {one: written.index(one) for one in written if one.isidentifier()},
            written,
            sizes.conditions(),
            [list(map(sizes.written, one.shape)) for one in outcome.tensors],
            list(map(sizes.written, outcome.numbers)),
        )
        if rules.checker()(self._call.sizes()) is None:
            raise NotExportable("its export does not hold for the sizes that it was made with")
        return rules

    def interface(self, rules: SizeRules, is_from_start: bool) -> Interface:
        names = [*self._names, *(f"count.{n}" for n in range(len(self._counters)))]
        taken = {FAULTS}
        inputs, outputs = (
            [_unique(name, taken) for name in some]
            for some in (names, output_names(self._call, self._real.form))
        )
        return Interface(
            call=digest_of(self._call.form),
            outcome=digest_of(self._real.form),
            inputs=inputs,
            input_ranks=[one.ndim for one in self.inputs],
            outputs=outputs,
            output_types=[_name_of(one.dtype) for one in self._real.tensors],
            narrow_type=_name_of(self._narrow) if self._narrow else None,
            counters=[self._call.numbers.index(one) for one in self._counters],
            sizes=rules,
            counts_from_the_start=is_from_start,
        )


class _Found:
    numbers: list[Any]
    outcome: Outcome


def _settings_of(model: nn.Module) -> list[Any]:
    """A size that is noted only when it is the largest so far turns up here as a symbol."""
    values = (value for one in model.modules() for value in vars(one).values())
    return [one if type(one) in (bool, int, float, str) else type(one) for one in values]


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _unique(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _free_axes(tensor: Tensor, is_state: bool, freedom: Freedom) -> list[int]:
    axes = [0, 2] if is_state and tensor.ndim == 4 else range(tensor.ndim)
    allowed = {Freedom.ALL: tensor.ndim, Freedom.BATCH: 1, Freedom.NONE: 0}[freedom]
    return [axis for axis in axes if axis < allowed and tensor.shape[axis] > 1]
