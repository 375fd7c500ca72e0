"""Starts and stops torch's profiler, and reads its raw events."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._C._profiler import ProfilerActivity, _ExperimentalConfig
from torch.autograd import profiler

from dlprof_jupyter.analysis.dataflow import TensorUse
from dlprof_jupyter.analysis.events import LABEL, OP, Event, Signature
from dlprof_jupyter.analysis.memory import Allocation
from dlprof_jupyter.analysis.signatures import SignatureTable
from dlprof_jupyter.torch_compat.device_work import DeviceWork, device_work, is_host_operator
from dlprof_jupyter.torch_compat.event_inputs import Inputs, inputs_in
from dlprof_jupyter.torch_compat.kineto_noise import kineto_lines_dropped

_C: Any = torch._C

# torch.profiler leaves these out of its tables too.
_HIDDEN = {
    "[memory]",
    "[OutOfMemory]",
    "profiler::_record_function_enter",
    "profiler::_record_function_enter_new",
    "profiler::_record_function_exit",
    "aten::is_leaf",
    "aten::output_nr",
    "aten::_version",
}


class ProfilerSession:
    """One start and stop of torch's profiler."""

    def __init__(self, memory: bool, with_gpu: bool = True) -> None:
        self.on_gpu = with_gpu and torch.cuda.is_available()
        self._activities = {ProfilerActivity.CPU}
        if self.on_gpu:
            self._activities.add(ProfilerActivity.CUDA)
        # torch reports allocations only to a profiler that follows a single thread.
        experimental = _ExperimentalConfig(profile_all_threads=not memory)
        state = _C._profiler.ProfilerState.KINETO
        config = _C._profiler.ProfilerConfig(state, True, memory, False, False, False, experimental)
        with kineto_lines_dropped():
            self._prepare(config)
            _C._autograd._enable_profiler(config, self._activities)
        profiler._run_on_profiler_start()

    def _prepare(self, config: Any) -> None:
        try:
            _C._autograd._prepare_profiler(config, self._activities)
        except RuntimeError as error:
            if "when it's not running" not in str(error):
                raise
            # An older torch cannot cancel another profiler's warm-up, only run it to its end.
            _C._autograd._enable_profiler(config, self._activities)
            _C._autograd._disable_profiler()
            _C._autograd._prepare_profiler(config, self._activities)

    def stop_collecting(self) -> None:
        """Take no new events. torch cannot undo this for a profiler that follows all threads."""
        with kineto_lines_dropped():
            _C._autograd._toggle_collection_dynamic(False, {ProfilerActivity.CPU})

    def stop(self) -> Any:
        profiler._run_on_profiler_stop()
        with kineto_lines_dropped():
            return _C._autograd._disable_profiler()


class EventReader:
    """Turns a stopped session's raw events into ours, without torch's slow Python objects."""

    def __init__(self, own_ranges: dict[str, Signature]) -> None:
        self._own_ranges = own_ranges
        self._signatures = SignatureTable()

    def read(self, result: Any, on_gpu: bool) -> tuple[list[Event], DeviceWork]:
        raws, inputs = result.events(), inputs_in(result)
        on_host = [raw for raw in raws if is_host_operator(raw)] if on_gpu else raws
        events: list[Event] = []
        launchers: dict[int, Event] = {}
        for raw in on_host:
            name = raw.name()
            if name in _HIDDEN:
                continue
            start = raw.start_ns()
            end = max(start, raw.end_ns())
            signature = self._own_ranges.get(name) or self._signature(
                name, raw, end - start, inputs
            )
            event = Event(signature, raw.device_resource_id(), start, end)
            if (number := raw.sequence_nr()) >= 0:
                is_node = signature.phase == "backward"
                event.link = (raw.fwd_thread_id() if is_node else raw.start_thread_id(), number)
            if on_gpu:
                launchers[raw.correlation_id()] = event
            events.append(event)
        return events, device_work(raws if on_gpu else [], launchers)

    def _signature(self, name: str, raw: Any, length: int, inputs: Inputs) -> Signature:
        shapes, dtypes = inputs.shapes(raw), raw.dtypes()
        key = (name, str(shapes), *dtypes)
        if known := self._signatures.stand_in(key, name, length):
            return known
        strides, values = inputs.strides(raw), raw.concrete_inputs()
        details = (str(strides), str(values))

        def make() -> Signature:
            kind = LABEL if raw.is_user_annotation() else OP
            return Signature(name, kind, shapes, dtypes, values, strides)

        return self._signatures.exact(key, name, *details, make)


def tensor_uses(result: Any, operators: list[Event]) -> Iterator[tuple[Event, TensorUse]]:
    """`operators` are outermost ones, in order."""
    wanted = {(event.start, event.signature.name): event for event in operators}
    found: dict[Event, TensorUse] = {}
    waiting = result.experimental_event_tree()
    while waiting:
        node = waiting.pop()
        start = node.start_time_ns
        if start > operators[-1].start or node.tag != _C._profiler._EventType.TorchOp:
            continue
        if (event := wanted.get((start, node.name))) is None:
            waiting += node.children
            continue
        inner: dict[int, None] = {}
        inside = node.children
        while inside:
            child = inside.pop()
            inside += child.children
            if child.tag == _C._profiler._EventType.TorchOp:
                inner |= {one: None for one in _identities(child) if isinstance(one, int)}
        found[event] = TensorUse(_identities(node), list(inner))
    return ((event, found[event]) for event in operators if event in found)


def _identities(node: Any) -> list[Any]:
    def identity(value: Any) -> Any:
        if isinstance(value, list):
            return [identity(item) for item in value]
        return getattr(value, "impl_ptr", None)

    return [identity(value) for value in node.typed[1].inputs]


def read_allocations(result: Any, thread: int, with_totals: bool = False) -> Iterator[Allocation]:
    waiting = result.experimental_event_tree()
    while waiting:
        node = waiting.pop()
        waiting += node.children
        if node.tag == _C._profiler._EventType.Allocation:
            block = node.typed[1]
            device = str(block.device)
            total = block.total_allocated if with_totals and device == "cpu" else None
            yield Allocation(node.start_time_ns, thread, device, block.ptr, block.alloc_size, total)
