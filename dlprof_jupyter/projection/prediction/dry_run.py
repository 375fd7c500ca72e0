"""In the worker: runs a step's Python without its arithmetic, and notes each operator call.

Shapes and strides come from fake tensors. The step itself is handed ordinary tensors whose memory
is never written, because libraries that see a fake tensor take other paths. Small and integer
work on the step's own data is really done, so that indices, masks and counters are true.
"""

import sys
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

from dlprof_jupyter.analysis.traffic import TensorSpec
from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.projection.prediction.describing import described, tensors_in
from dlprof_jupyter.projection.replay.calls import Call
from dlprof_jupyter.projection.replay.operands import spec_of
from dlprof_jupyter.torch_compat.autograd import is_in_backward
from dlprof_jupyter.torch_compat.operators import (
    LightDispatchMode,
    name_of,
    schema_of,
    shapes_only_mode,
    sparse_values,
    written_names,
)
from dlprof_jupyter.torch_compat.trees import tree_map_only

_MOST_REAL_ELEMENTS, _SCALAR_ELEMENTS = 1 << 20, 64
_MOST_OPERATORS = 500_000
_CHOOSING = ("topk", "sort", "max", "min", "kthvalue", "median", "mode")
_ALLOCATING = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_")

Allocator = Callable[[Call | None, list[TensorSpec]], list[torch.Tensor]]
"""Makes the outputs of a call that is not run."""


@dataclass(eq=False, slots=True)
class Memory:
    """What is known about one storage."""

    number: int
    bytes: int
    is_true: bool
    """Whether it holds what a real step would."""
    is_written: bool = True


@dataclass(slots=True)
class TracedCall:
    name: str
    call: Call | None
    """None if it cannot be made again."""
    inputs: list[int]
    """Memory numbers, in the order of `call.tensors()`."""
    outputs: list[int]
    made: tuple[TensorSpec, ...]
    """The outputs that are new memory."""
    live_bytes: int
    """Of the memory that has been seen so far, before this call."""
    in_backward: bool


@dataclass
class StepTrace:
    calls: list[TracedCall] = field(default_factory=list)
    gaps_ms: list[float] = field(default_factory=list)
    """The time before each call, and after the last."""
    python_calls: int = 0
    """Of Python and C functions, by the step's own code."""
    guessed: set[str] = field(default_factory=set)
    """Operators that gave a shape or a decision from values that were not computed."""
    from_data: set[str] = field(default_factory=set)
    """Operators whose output shape came from the step's own data."""
    varies: bool = False
    is_compiled: bool = False


def kernel_calls(trace: StepTrace) -> Iterator[Call]:
    # Tracing makes autograd detach each tensor that it saves; a real step does not.
    return (one.call for one in trace.calls if one.call and one.call.name != "detach")


class DryRun(LightDispatchMode):
    sees_remedies = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fake = shapes_only_mode()
        self._layouts: dict[Any, Any] = {}
        self._numbers = count()
        self._live_bytes = 0
        self._counts_memory = True
        self._trace = StepTrace()
        self._allocate: Allocator = _unwritten
        self._left = 0.0

    def run(
        self, step: Callable[[], object], counts_memory: bool, allocate: Allocator | None = None
    ) -> StepTrace:
        """Counting memory slows the Python between the calls, so timed runs go without."""
        self._trace, self._counts_memory = StepTrace(), counts_memory
        self._allocate = allocate or _unwritten
        with self:
            self._left = time.perf_counter()
            step()
            self._trace.gaps_ms.append(1e3 * (time.perf_counter() - self._left))
        return self._trace

    def count_python_calls(self, step: Callable[[], object]) -> int:
        """Unlike the time between operators, the count is free of what tracing itself costs."""
        calls = 0

        def note(_: Any, event: str, __: Any) -> None:
            nonlocal calls
            calls += event in ("call", "c_call")

        def counted() -> None:
            sys.setprofile(note)
            try:
                step()
            finally:
                sys.setprofile(None)

        self.run(counted, counts_memory=False)
        return calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        counter = sys.getprofile()
        sys.setprofile(None)
        trace = self._trace
        trace.gaps_ms.append(1e3 * (time.perf_counter() - self._left))
        if len(trace.calls) > _MOST_OPERATORS:
            raise TrialError(
                f"The step made over {_MOST_OPERATORS:,} operator calls. Pass a single step; a "
                "loop that waits for a value, such as a loss, cannot end without the arithmetic."
            )
        result = self._dispatch(func, args, kwargs or {})
        self._left = time.perf_counter()
        sys.setprofile(counter)
        return result

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        inputs = tensors_in((args, kwargs))
        if any(tensor.device.type not in ("cpu", "meta") for tensor in inputs):
            raise TrialError("The step uses a GPU. dl.predict models CPUs; see dl.simulate.")
        memories = [self._memory_of(tensor, True) for tensor in inputs]
        is_true = all(memory.is_true for memory in memories)
        call = described(func, args, kwargs, lambda one: self._memory_of(one, True).is_true)
        live = self._live_bytes
        layouts = self._layouts_of(func, call, args, kwargs, inputs)
        if layouts is None or _is_done_for_real(func, layouts, inputs, is_true):
            result = self._really(func, args, kwargs, inputs, is_true)
        else:
            is_true = False
            result = self._pretend(func, call, layouts, inputs)
        outputs = tensors_in(result)
        read = [memory.number for memory in memories]
        written = [self._memory_of(tensor, is_true).number for tensor in outputs]
        made = tuple(
            spec_of(tensor)
            for tensor, number in zip(outputs, written, strict=True)
            if number not in read and tensor.layout == torch.strided
        )
        traced = TracedCall(func.name(), call, read, written, made, live, is_in_backward())
        self._trace.calls.append(traced)
        if not is_true:
            for tensor in _written_by(func, args, kwargs):
                self._memory_of(tensor, False).is_true = False
        return result

    def _really(self, func: Any, args: Any, kwargs: Any, inputs: list[Any], is_true: bool) -> Any:
        if func.namespace in ("c10d", "_c10d_functional"):
            raise TrialError("The step communicates with other ranks. See dl.simulate.")
        if not _only_relabels(func):
            for tensor in inputs:
                self._make_plausible(tensor)
        result = func(*args, **kwargs)
        name = name_of(func)
        if torch.Tag.dynamic_output_shape in func.tags and _shape_needs_values(name, inputs):
            masks = [one for one in inputs if one.dtype == torch.bool or name != "index"]
            known = all(self._memory_of(one, True).is_true for one in masks)
            (self._trace.from_data if known else self._trace.guessed).add(name)
        elif type(result) in (bool, int) and torch.Tag.data_dependent_output in func.tags:
            self._trace.guessed |= set() if is_true else {"item"}
        return result

    def _pretend(self, func: Any, call: Call | None, layouts: Any, inputs: list[Any]) -> Any:
        new = [leaf.spec for leaf in _leaves(layouts) if leaf.place is None]
        made = iter(self._allocate(call, new))

        def output(leaf: _OutputRecipe) -> torch.Tensor:
            if leaf.place is not None:
                return inputs[leaf.place]  # type: ignore[no-any-return]
            tensor = next(made)
            self._memory_of(tensor, False).is_written = False
            if tensor.numel() <= _SCALAR_ELEMENTS:
                # `tolist` and `numpy` read memory without an operator.
                self._make_plausible(tensor)
            return tensor

        return tree_map_only(_OutputRecipe, output, layouts) if schema_of(func).returns else None

    def _layouts_of(self, func: Any, call: Call | None, args: Any, kwargs: Any, inputs: Any) -> Any:
        """The outputs as fake tensors give them, or None if only running it can tell."""
        if _only_relabels(func) or any(tensor.is_mkldnn for tensor in inputs):
            return None
        if name_of(func) == "_embedding_bag_backward" and args[9]:
            # Fake tensors give it a dense gradient even where a sparse one is asked for.
            return None
        if any(tensor.is_sparse for tensor in inputs):
            return _OutputRecipe(spec_of(inputs[0]), 0) if _updates_dense(func, inputs) else None
        if call is not None and call in self._layouts:
            return self._layouts[call]
        try:
            with self._fake:
                fakes = {id(tensor): _like(tensor) for tensor in inputs}
                faked = tree_map_only(torch.Tensor, lambda one: fakes[id(one)], (args, kwargs))
                result = func(*faked[0], **faked[1])
            places = {id(fakes[id(tensor)]): place for place, tensor in enumerate(inputs)}
            layouts = tree_map_only(
                torch.Tensor, lambda one: _OutputRecipe(spec_of(one), places.get(id(one))), result
            )
            # An `out` argument that is resized, or a result that is no tensor, needs a real run.
            resized = any(fakes[id(tensor)].shape != tensor.shape for tensor in inputs)
            layouts = None if resized or not isinstance(result, _RESULTS) else (layouts or ())
        except Exception:
            layouts = None
        self._layouts[call] = layouts
        return layouts

    def _memory_of(self, tensor: torch.Tensor, is_true: bool) -> Memory:
        if tensor.is_sparse:
            tensor = sparse_values(tensor)
        elif tensor.layout != torch.strided:
            return Memory(-1, 0, False)
        storage: Any = tensor.untyped_storage()
        memory: Memory | None = getattr(storage, "_dlprof_memory", None)
        if memory is None:
            # Whatever comes from the weights is never computed, however small the model.
            is_true = is_true and not isinstance(tensor, torch.nn.Parameter)
            memory = storage._dlprof_memory = Memory(next(self._numbers), storage.nbytes(), is_true)
            if self._counts_memory:
                self._live_bytes += memory.bytes
                weakref.finalize(storage, self._freed, memory.bytes)
        return memory

    def _freed(self, size: int) -> None:
        self._live_bytes -= size

    def _make_plausible(self, tensor: torch.Tensor) -> None:
        memory = self._memory_of(tensor, True)
        if memory.is_written or tensor.layout != torch.strided:
            return
        memory.is_written = True
        whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
        if whole.is_floating_point():
            whole.uniform_(0.05, 1)
        else:
            whole.zero_()


_RESULTS = (torch.Tensor, tuple, list, type(None))


@dataclass(frozen=True, slots=True)
class _OutputRecipe:
    spec: TensorSpec
    place: int | None
    """Of the input that is returned, if one is."""


def _leaves(layouts: Any) -> list[_OutputRecipe]:
    if isinstance(layouts, tuple | list):
        return [leaf for item in layouts for leaf in _leaves(item)]
    return [layouts] if isinstance(layouts, _OutputRecipe) else []


def _is_done_for_real(func: Any, layouts: Any, inputs: list[Any], is_true: bool) -> bool:
    outputs = [leaf.spec for leaf in _leaves(layouts)]
    if outputs and not any("float" in spec.dtype or "complex" in spec.dtype for spec in outputs):
        return True
    if name_of(func) in _CHOOSING:
        return True
    sizes = [*(tensor.numel() for tensor in inputs), *(spec.span for spec in outputs)]
    return is_true and max(sizes, default=0) <= _MOST_REAL_ELEMENTS and name_of(func) not in _HEAVY


_HEAVY = ("mm", "bmm", "addmm", "convolution")


def _only_relabels(func: Any) -> bool:
    name = name_of(func)
    return bool(
        func.is_view
        or torch.Tag.inplace_view in func.tags
        or name in _ALLOCATING
        or name in ("_unsafe_view", "_nnz", "sparse_dim", "dense_dim", "is_coalesced")
        or name.startswith(("_sparse_coo_tensor", "_record_function"))
    )


def _updates_dense(func: Any, inputs: list[Any]) -> bool:
    return bool(name_of(func).endswith("_") and not inputs[0].is_sparse)


def _shape_needs_values(name: str, inputs: list[Any]) -> bool:
    if name == "index":
        return any(tensor.dtype == torch.bool for tensor in inputs[1:])
    return name not in ("one_hot", "_ctc_loss")


def _written_by(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if not schema_of(func).is_mutable:
        return []
    given = dict(zip((one.name for one in schema_of(func).arguments), args, strict=False)) | kwargs
    return tensors_in([given.get(name) for name in written_names(func)])


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")


def _unwritten(_: Call | None, specs: list[TensorSpec]) -> list[torch.Tensor]:
    return [unwritten(spec) for spec in specs]


def unwritten(spec: TensorSpec) -> torch.Tensor:
    dtype = getattr(torch, spec.dtype)
    return torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device="cpu")
