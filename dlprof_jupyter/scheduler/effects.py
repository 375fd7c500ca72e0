"""What must stay in order in a graph: data, writes to shared memory, and random numbers."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from dlprof_jupyter.torch_compat.operators import TorchDispatchMode, schema_of, written_names
from dlprof_jupyter.torch_compat.trees import tensors_in

NUMBERS = (int, float)
_INPUTS, _RANDOM = "inputs", "random"
# These are tagged as random even when their arguments turn the randomness off.
_SOMETIMES_RANDOM = ("dropout", "attention", "lstm", "gru", "rnn")


@dataclass(frozen=True)
class Effects:
    after: frozenset[int]
    alone: bool
    shapes: str
    number: float | None
    """Its value, if that is one."""


def operator_nodes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op.startswith("call_")]


def observe(module: fx.GraphModule, inputs: list[Any]) -> tuple[Any, list[Effects]]:
    """Runs the graph once, for real, and watches the ATen calls beneath each node."""
    observer = _Observer(module, inputs)
    return observer.boxed_run(inputs), observer.effects


class _EffectsMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written: list[Any] = []
        self.random = self.foreign = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        parameters = schema_of(func).arguments
        given = dict(zip((one.name for one in parameters), args, strict=False)) | (kwargs or {})
        self.written += [given.get(name) for name in written_names(func)]
        # Batch norm's schemas do not admit that it updates these.
        updates = given.get("training") or given.get("use_input_stats")
        if updates and "functional" not in func.__name__:
            self.written += [given.get("running_mean"), given.get("running_var")]
        self.foreign |= func.namespace not in ("aten", "prims", "prim")
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        state = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        is_optional = any(word in func.__name__ for word in _SOMETIMES_RANDOM)
        self.random |= not is_optional or not torch.equal(state, torch.get_rng_state())
        return result


class _Observer(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, inputs: list[Any]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.effects: list[Effects] = []
        self._places = {node: place for place, node in enumerate(operator_nodes(module))}
        self._inputs: set[Hashable] = set()
        self._inputs = set(self._memory(inputs))
        self._writer: dict[Hashable, int] = {}
        self._readers: dict[Hashable, set[int]] = defaultdict(set)
        self._barrier: int | None = None

    def run_node(self, n: fx.Node) -> Any:
        if n not in self._places:
            return super().run_node(n)
        place, arguments = self._places[n], [self.env[one] for one in n.all_input_nodes]
        tensors = tensors_in(arguments)
        read = set(self._memory(tensors))
        shapes = ", ".join("×".join(map(str, t.shape)) for t in tensors[:3] if not t.is_nested)
        with _EffectsMode() as watch:
            result = super().run_node(n)
        written = set(self._memory(watch.written))
        if watch.random:
            written.add(_RANDOM)
        # An operator from another library may do anything, and these may share memory unseen.
        alone = watch.foreign or any(t.layout != torch.strided for t in tensors)
        alone |= any(t.layout != torch.strided for t in tensors_in(result)) and not (
            # An embedding's sparse gradient, which nothing in the graph touches again.
            n.graph.output_node() in n.users and len(n.users) == 1 and not written
        )
        alone |= n.target in ("set_", "requires_grad_", "detach_", "retain_grad")

        after = {self._places[one] for one in n.all_input_nodes if one in self._places}
        after |= {self._writer[key] for key in read | written if key in self._writer}
        for key in written:
            after |= self._readers.pop(key, set())
            self._writer[key] = place
        for key in read - written:
            self._readers[key].add(place)
        if self._barrier is not None:
            after.add(self._barrier)
        if alone:
            after |= set(range(self._barrier or 0, place))
            self._barrier = place
        number = result if isinstance(result, NUMBERS) else None
        self.effects.append(Effects(frozenset(after), alone, shapes, number))
        return result

    def _memory(self, values: Any) -> Iterator[Hashable]:
        """Inputs count as one block, since those of a later call may overlap."""
        for tensor in tensors_in(values):
            if tensor.layout == torch.strided:
                storage = StorageWeakRef(tensor.untyped_storage())
                yield _INPUTS if storage in self._inputs else storage
