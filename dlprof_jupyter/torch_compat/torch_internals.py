"""The private torch APIs that capture calls. Those that it replaces are in `patches`."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
import torch._dynamo
from torch._C._dynamo import eval_frame
from torch._C._profiler import ProfilerActivity, _ExperimentalConfig, _RecordFunctionFast
from torch.autograd import profiler

from dlprof_jupyter.analysis.dataflow import TensorUse
from dlprof_jupyter.analysis.events import LABEL, OP, Event, Signature
from dlprof_jupyter.analysis.memory import Allocation
from dlprof_jupyter.analysis.signatures import SignatureTable
from dlprof_jupyter.torch_compat.device_work import DeviceWork, device_work, is_host_operator
from dlprof_jupyter.torch_compat.kineto_noise import kineto_lines_dropped

_C: Any = torch._C
_dynamo: Any = torch._dynamo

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
# Dynamo's own ranges around a compilation, which is reported apart.
_COMPILER_LABEL = re.compile(r"\w+_data: .*compile_id=")
_COMPILER_RANGE = re.compile(r"(dynamo|gc|entire_\w+_compile|.*\(dynamo_timed\))$")
# Python code in these parts of torch never runs inside a range that C++ holds open.
_PLAIN_TORCH = (
    "torch.nn.",
    "torch.optim.",
    "torch.utils.data.",
    "torch.utils._contextlib",
    "torch.amp.",
    "torch.autograd.grad_mode",
    "torch.distributions.",
    "torch.functional",
    "torch._tensor",
    "torch._jit_internal",
)


def is_compiler_bookkeeping(signature: Signature) -> bool:
    return bool(
        (_COMPILER_RANGE if signature.kind == OP else _COMPILER_LABEL).match(signature.name)
    )


def may_hold_a_range(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__") or ""
    # torch.autograd's own functions enter the engine through torch.autograd.graph.
    if module.startswith("torch.") and module != "torch.autograd":
        return not module.startswith(_PLAIN_TORCH)
    # From torch 2.14, no frame of torch's stands above the static forward of an autograd Function.
    name, arguments = frame.f_code.co_name, frame.f_code.co_varnames
    return name == "__torch_dispatch__" or (name == "forward" and arguments[:1] != ("self",))


def pack_hook_code() -> CodeType | None:
    """Operators call this thread's hook for saved tensors with no frame of torch's in between."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    hook = hooks[0] if hooks else None
    while isinstance(hook, partial):
        hook = hook.func
    function = hook if hasattr(hook, "__code__") else type(hook).__call__
    return getattr(function, "__code__", None)


def set_library_verbosity(onednn: int, mkl: int) -> None:
    if torch.backends.mkldnn.is_available():
        _C._verbose.mkldnn_set_verbose(onednn)
    if torch.backends.mkl.is_available():
        _C._verbose.mkl_set_verbose(mkl)


def wait_for_gpus() -> bool:
    """Whether any is in use. Waiting for an unused one would take memory on it."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    used = [device for device in devices if _C._cuda_hasPrimaryContext(device)]
    for device in used:
        torch.cuda.synchronize(device)
    return bool(used)


def is_capturing_a_cuda_graph() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def set_recording_on_this_thread(enabled: bool) -> None:
    _C._autograd._enable_record_function(enabled)


def is_compiled(module: torch.nn.Module) -> bool:
    if isinstance(module, _dynamo.OptimizedModule):
        return True
    # Remedies sit in the slot of Module.compile() too, and say whether they compile.
    call = getattr(module, "_compiled_call_impl", None)
    return call is not None and bool(getattr(call, "compiles", True))


def type_name(module: torch.nn.Module) -> str:
    wrapped = isinstance(module, _dynamo.OptimizedModule)
    return type(module._orig_mod if wrapped else module).__name__


def never_compile(function: Callable[..., Any], and_callees: bool = True) -> None:
    """Keep Dynamo from compiling our own code when compiled code calls it."""
    action = eval_frame._FrameAction
    callees = action.SKIP if and_callees else action.DEFAULT
    strategy = eval_frame._FrameExecStrategy(action.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def open_range(name: str) -> Any:
    handle = _RecordFunctionFast(name)
    handle.__enter__()
    return handle


def close_range(handle: Any) -> None:
    """End one of our ranges, or end a user's label early (ending it again does nothing)."""
    if isinstance(handle, profiler.record_function):
        torch.ops.profiler._record_function_exit._RecordFunction(handle.record)
        return
    # Raised if another thread started a session after this range found none running.
    with suppress(RuntimeError):
        handle.__exit__(None, None, None)


class Session:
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
            _C._autograd._prepare_profiler(config, self._activities)
            _C._autograd._enable_profiler(config, self._activities)
        profiler._run_on_profiler_start()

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
        raws = result.events()
        on_host = [raw for raw in raws if is_host_operator(raw)] if on_gpu else raws
        events: list[Event] = []
        launchers: dict[int, Event] = {}
        for raw in on_host:
            name = raw.name()
            if name in _HIDDEN:
                continue
            start = raw.start_ns()
            end = max(start, raw.end_ns())
            signature = self._own_ranges.get(name) or self._signature(name, raw, end - start)
            event = Event(signature, raw.device_resource_id(), start, end)
            if (number := raw.sequence_nr()) >= 0:
                is_node = signature.phase == "backward"
                event.link = (raw.fwd_thread_id() if is_node else raw.start_thread_id(), number)
            if on_gpu:
                launchers[raw.correlation_id()] = event
            events.append(event)
        return events, device_work(raws if on_gpu else [], launchers)

    def _signature(self, name: str, raw: Any, length: int) -> Signature:
        shapes, dtypes = raw.structured_input_shapes(), raw.dtypes()
        key = (name, str(shapes), *dtypes)
        if known := self._signatures.stand_in(key, name, length):
            return known
        strides, values = raw.structured_input_strides(), raw.concrete_inputs()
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


def read_allocations(result: Any, thread: int) -> Iterator[Allocation]:
    waiting = result.experimental_event_tree()
    while waiting:
        node = waiting.pop()
        waiting += node.children
        if node.tag == _C._profiler._EventType.Allocation:
            block = node.typed[1]
            device = str(block.device)
            yield Allocation(node.start_time_ns, thread, device, block.ptr, block.alloc_size)
