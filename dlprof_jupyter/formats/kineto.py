"""Turns one Kineto trace, from 2020 on, into a profile."""

import re
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import msgspec

from dlprof_jupyter.analysis.attribution import Attribution
from dlprof_jupyter.analysis.breakdowns import NS_PER_MS, phase_table, tables_from
from dlprof_jupyter.analysis.events import (
    LABEL,
    MODULE,
    OP,
    CallTree,
    DeviceEvent,
    Event,
    ModuleNode,
    Signature,
)
from dlprof_jupyter.analysis.memory import Allocation, MemoryTracker
from dlprof_jupyter.analysis.signatures import SignatureTable
from dlprof_jupyter.analysis.step_times import step_stats, throughput_stats
from dlprof_jupyter.analysis.tally import Tally
from dlprof_jupyter.analysis.timeline import Timeline, busy_time
from dlprof_jupyter.analysis.trace_phases import infer_phases, time_by_phase
from dlprof_jupyter.analysis.trace_steps import Range, step_table
from dlprof_jupyter.base.dtypes import find_dtype
from dlprof_jupyter.base.errors import BadContent
from dlprof_jupyter.formats.kineto_calls import runtime_calls, stream_name
from dlprof_jupyter.formats.kineto_json import Arguments, Distributed, Record, Trace
from dlprof_jupyter.profiles.facts import Environment, Stats
from dlprof_jupyter.profiles.profile import ProfileData

_LAUNCH, _KERNEL, _COPY, _UNKNOWN = "launch", "kernel", "copy", "unknown"
_ROLES = {
    **dict.fromkeys(("cpu_op", "Operator"), OP),
    "user_annotation": LABEL,
    "python_function": MODULE,
    **dict.fromkeys(("cuda_runtime", "Runtime"), _LAUNCH),
    **dict.fromkeys(("kernel", "Kernel"), _KERNEL),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), _COPY),
}
# Spans around work that has events of its own, and the profiler's notes.
_NO_WORK = re.compile(r"^trace$|overhead|annotation|_sync$|_event$|_range$|_insight$|counter", re.I)
_COPYING = re.compile(r"memcpy|memset|\bdma", re.I)
_WAITING = re.compile(r"(event|stream|context|device)[ _]?(wait|record|sync)", re.I)
_STEP, _MODULE_PREFIX = "ProfilerStep*", "nn.Module: "
_LABEL_PREFIXES = (_STEP, "Optimizer.", "enumerate(DataLoader)")
_MOST_MICROSECONDS = 4e15
MOST_DEPTH = 1000
_NO_ARGUMENTS = Arguments()


def read_trace(trace: Trace, name: str) -> tuple[int | None, ProfileData]:
    """The trace's rank, if it states one, and its profile."""
    reader = _Reader()
    for record in trace.trace_events:
        reader.add(record)
    trace.trace_events.clear()
    if not reader.events and not reader.device_events:
        raise BadContent("it is a Chrome trace with no PyTorch operators or GPU kernels in it")
    tree, roots = CallTree(reader.events), ModuleNode("", "")
    if any(event.depth > MOST_DEPTH for event in tree.events):
        raise BadContent(f"its events nest deeper than the limit of {MOST_DEPTH}")
    _name_modules(tree, roots)
    closures = infer_phases(tree, Attribution(roots).apply(tree))
    on_device = reader.tie_device_events(tree)

    tally, timeline, memory = Tally(), Timeline(), MemoryTracker()
    for event in tree.events:
        tally.add_event(event)
    for kernel in on_device:
        if kernel.is_kernel:
            tally.add_kernel(kernel)
    timed: list[Event | DeviceEvent] = [*tree.events, *on_device]
    origin, end = min(event.start for event in timed), max(event.end for event in timed)
    timeline.add_events(tree.events, origin)
    timeline.add_device_events(on_device, origin, reader.add_runtime_calls(timeline, tree, origin))
    memory.add(reader.allocations, tree, origin)

    job = trace.distributed_info or Distributed()
    rank = job.rank if job.rank is not None and 0 <= job.rank < 1 << 31 else None
    steps = step_table(reader.steps, tree, reader.launch_times(), origin, rank)
    memory_stats, memory_tables = memory.results(rank)
    tables, notes = tables_from(tally, rank), []
    if reader.unusable:
        notes.append(f"{reader.unusable:,} events without a usable time were left out.")
    if reader.unknown:
        kinds = ", ".join(kind[:40] for kind, _ in reader.unknown.most_common(5))
        notes.append(f"{reader.unknown.total():,} events of unknown kinds were left out: {kinds}.")
    if tree.events and not reader.has_shapes:
        notes.append(
            "The trace has no shapes, so FLOPs and bytes are unknown (record_shapes=True)."
        )
    if tables["ops"].groupby("name")["self_ms"].sum().max() * NS_PER_MS > 1.005 * (end - origin):
        notes.append("Several threads ran at once, so a time above the wall time has no share.")
    if on_device:
        notes.append("Phases and operator times are the host's; GPU time is under kernels.")
    return rank, ProfileData(
        name=name,
        source="trace",
        wall_ms=(end - origin) / NS_PER_MS,
        stats=Stats(
            device_busy_ms=busy_time(on_device) / NS_PER_MS if on_device else None,
            origin_ns=reader.on_clock(origin, trace.base_time_nanoseconds or 0),
            **step_stats(steps),
            **throughput_stats(steps, None),
            **memory_stats,
        ),
        environment=Environment(
            device=next((device.name for device in trace.device_properties or ()), None),
            world_size=job.world_size,
            backend=job.backend,
        ),
        notes=notes,
        phases=phase_table(time_by_phase(tree, closures, origin, end)),
        steps=steps,
        events=timeline.table(rank),
        **tables,
        **memory_tables,
    )


class _Reader:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.device_events: list[tuple[DeviceEvent, Arguments]] = []
        self.allocations: list[Allocation] = []
        self.steps: list[Range] = []
        self.unusable = 0
        self.unknown: Counter[str] = Counter()
        self.has_shapes = False
        self._launches: dict[Hashable, tuple[Hashable, int, int, Hashable, str]] = {}
        self._syncs: list[Record] = []
        self._by_external_id: dict[Hashable, Event] = {}
        self._signatures = SignatureTable()
        self._threads: dict[tuple[Any, Any], str] = {}
        self._origin: float | None = None

    def add(self, record: Record) -> None:
        name, args = record.name or "", record.args or _NO_ARGUMENTS
        role = (_ROLES.get(record.cat or "") or _other_role(record)) if record.ph == "X" else None
        if record.cat == "cuda_sync":
            self._syncs.append(record)
        if role == _UNKNOWN:
            self.unknown[record.cat or "no category"] += 1
            return
        if role is None and name != "[memory]":
            return
        if role == MODULE and not name.startswith(_MODULE_PREFIX):
            return
        time, length = record.ts, record.dur if role else 0
        if time is None or length is None or not 0 <= length < _MOST_MICROSECONDS > abs(time):
            self.unusable += 1
            return
        if self._origin is None:
            self._origin = time
        start = round((time - self._origin) * 1000)
        end = start + round(length * 1000)
        if role in (_KERNEL, _COPY):
            stream = stream_name(record.pid, record.tid)
            on_device = DeviceEvent(name, role == _KERNEL, stream, start, end, None, _message(args))
            self.device_events.append((on_device, args))
            return
        thread = self._threads.get((record.pid, record.tid)) or self._name_thread(record)
        if role == _LAUNCH:
            self._launches[args.correlation] = (thread, start, end, _external_id(args), name)
        elif role is not None:
            self._add_event(name, role, args, thread, start, end)
        elif args.size and args.address is not None and abs(args.size) < 1 << 48:
            device = f"cuda:{args.device_id}" if args.device_type else "cpu"
            self.allocations.append(Allocation(start, thread, device, args.address, args.size))

    def tie_device_events(self, tree: CallTree) -> list[DeviceEvent]:
        """A kernel shares an id with its launch call, and that call lies inside the operator."""
        for kernel, args in self.device_events:
            launch = None if args.correlation is None else self._launches.get(args.correlation)
            if launch and launch[0] in tree.threads:
                kernel.launcher = tree.operator_around(launch[0], (launch[1] + launch[2]) // 2)
            elif (external := launch[3] if launch else _external_id(args)) != args.correlation:
                kernel.launcher = self._by_external_id.get(external)
            if kernel.launcher is not None:
                kernel.launcher.device += kernel.end - kernel.start
        return [kernel for kernel, _ in self.device_events]

    def add_runtime_calls(self, timeline: Timeline, tree: CallTree, origin: int) -> dict[int, int]:
        """Keeps the calls that launch or wait. Gives each device event's launch, by its place."""
        numbers: dict[Hashable, int] = {}
        for key, call in runtime_calls(self._launches, self.device_events, self._syncs).items():
            if tree.threads and call.start >= origin:
                numbers[key] = call.launch
                timeline.add_runtime_call(call, tree, origin)
        correlations = enumerate(args.correlation for _, args in self.device_events)
        return {place: numbers[one] for place, one in correlations if one in numbers}

    def launch_times(self) -> list[int]:
        launching = {args.correlation for _, args in self.device_events}
        return [call[1] for correlation, call in self._launches.items() if correlation in launching]

    def on_clock(self, time: int, base_ns: float) -> int | None:
        """Newer traces count from a base of their own, which need not be the same on each rank."""
        ns = base_ns + round((self._origin or 0) * 1000) + time
        return int(ns) if abs(ns) < 1 << 63 else None

    def _name_thread(self, record: Record) -> str:
        name = str(record.tid)
        if any(str(tid) == name and str(pid) != str(record.pid) for pid, tid in self._threads):
            name = f"{record.pid}/{record.tid}"
        self._threads[record.pid, record.tid] = name
        return name

    def _add_event(
        self, name: str, kind: str, args: Arguments, thread: str, start: int, end: int
    ) -> None:
        if name.startswith("ProfilerStep#"):
            number = re.fullmatch(r"ProfilerStep#([0-9]{1,15})", name)
            self.steps.append(Range(int(number[1]) if number else None, start, end))
            name = _STEP
        key = (name, kind, bytes(args.dims or args.dims_of_2020), bytes(args.types))
        signature = self._signatures.stand_in(key, name, end - start)
        if signature is None:
            details = bytes(args.strides), bytes(args.values)
            strides, values = (text.decode(errors="replace") for text in details)
            make = partial(_signature, *key, *details)
            signature = self._signatures.exact(key, name, strides, values, make)
            self.has_shapes |= kind == OP and bool(signature.shapes)
        event = Event(signature, thread, start, end)
        if args.sequence is not None and args.sequence >= 0:
            # A trace does not say which thread a forward operator had in autograd's numbering.
            event.link = (None, args.sequence)
        if kind == OP and (external := _external_id(args)):
            self._by_external_id[external] = event
        self.events.append(event)


def _other_role(record: Record) -> str | None:
    """Each maker of devices adds its own categories, which follow CUDA's pattern."""
    category, name, args = record.cat or "", record.name or "", record.args or _NO_ARGUMENTS
    if _NO_WORK.search(category):
        return None
    if category.lower().endswith(("_runtime", "_driver")):
        return _LAUNCH
    if _COPYING.search(category):
        return _COPY
    if not (args.stream or args.device or category == "mtia_ccp_events"):
        return _UNKNOWN
    if _WAITING.match(name):
        return None
    return _COPY if _COPYING.search(name) else _KERNEL


def _external_id(args: Arguments) -> Hashable:
    return args.external_id or args.external_id_of_2020


def _message(args: Arguments) -> float | None:
    dtype = find_dtype(str(args.dtype))
    usable = args.message_elements is not None and 0 <= args.message_elements < 1 << 60
    return (args.message_elements or 0) * dtype.bytes if dtype and usable else None


def _signature(
    name: str, kind: str, dims: bytes, types: bytes, strides: bytes, values: bytes
) -> Signature:
    # Before 2022, labels shared the operators' category.
    kind = LABEL if name.startswith(_LABEL_PREFIXES) else kind
    dtypes = [str(dtype) for dtype in _json_list(types) or ()]
    # Each value is text in Python's spelling, such as "[2, 2]" or "False".
    parsed = [_scalar(str(value)) for value in _json_list(values) or ()]
    return Signature(name, kind, _json_list(dims), dtypes, parsed, _json_list(strides) or ())


@lru_cache(maxsize=4096)
def _scalar(text: str) -> Any:
    # torch writes whole real numbers as "1."
    return _json((text + "0" if text.endswith(".") else text).lower().encode()) if text else None


def _json(text: bytes) -> Any:
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return msgspec.json.decode(text)
    return None


def _json_list(text: bytes) -> list[Any] | None:
    value = _json(text) if text and b"[" * 8 not in text else None
    return value if isinstance(value, list) else None


def _name_modules(tree: CallTree, roots: ModuleNode) -> None:
    """A trace made with stacks names modules like `Linear_3`; their nesting gives the path."""
    signatures: dict[ModuleNode, Signature] = {}
    for event in tree.events:
        event.module = event.parent.module if event.parent else None
        if event.signature.kind == MODULE:
            name = event.signature.name.removeprefix(_MODULE_PREFIX)
            node = event.module = (event.module or roots).child(name, re.sub(r"_\d+$", "", name))
            if node not in signatures:
                signatures[node] = Signature(node.path, MODULE, module=node)
            event.signature = signatures[node]
