"""Starts and stops torch's profiler together with the library log."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from dlprof_jupyter.analysis.dataflow import UsesOf
from dlprof_jupyter.analysis.events import (
    COMPILE,
    LABEL,
    MODULE,
    Event,
    ModuleNode,
    Signature,
)
from dlprof_jupyter.analysis.memory import Allocation
from dlprof_jupyter.capture.engine_calls import EngineCalls
from dlprof_jupyter.capture.ledger import RecordedSpan
from dlprof_jupyter.capture.library_log import LibraryLog
from dlprof_jupyter.capture.memory_watch import MemoryWatch
from dlprof_jupyter.torch_compat.device_work import DeviceWork
from dlprof_jupyter.torch_compat.profiler_ranges import (
    close_range,
    is_compiler_bookkeeping,
    open_range,
    set_recording_on_this_thread,
)
from dlprof_jupyter.torch_compat.profiler_session import (
    EventReader,
    ProfilerSession,
    read_allocations,
    tensor_uses,
)

_MARK, _STOP, _COMPILE = "dlprof/mark", "dlprof/stop", "dlprof/compile"


class Mark(NamedTuple):
    """Where a span begins: on our clock, and in the library log."""

    span: RecordedSpan
    thread: int
    now: int
    log_position: int


class Chunk(NamedTuple):
    """What one session recorded. `mark_times` are the marks on the events' clock."""

    events: list[Event]
    device: DeviceWork
    allocations: list[Allocation]
    log: str
    marks: list[Mark]
    mark_times: list[int]
    uses_of: UsesOf


class OpenRange:
    """A module call or a label that has not ended, and its handle in the running session."""

    what: ModuleNode | str | None = None
    thread = 0
    handle: Any = None


class Collector:
    def __init__(self, memory: bool) -> None:
        self.watch: MemoryWatch | None = None
        self.log = LibraryLog()
        self.running = False
        self.tracks_memory = memory
        self._session: ProfilerSession | None = None
        self._compiled, self._engines = False, EngineCalls()
        self._marks: list[Mark] = []
        self._open: dict[OpenRange, None] = {}
        self._mark = Signature(_MARK)
        self._own = {
            _MARK: self._mark,
            _STOP: Signature(_STOP),
            _COMPILE: Signature("torch.compile", COMPILE),
        }
        self._names: dict[tuple[ModuleNode | str, bool], str] = {}
        self._reader = EventReader(self._own)

    def start(self) -> None:
        self._session = ProfilerSession(self.tracks_memory)
        self.log.start()
        self._engines.start()
        self.running = True

    @property
    def follows_one_thread(self) -> bool:
        return self.running and self.tracks_memory

    def resume_ranges(self) -> None:
        for opened in list(self._open):
            if opened.what and opened.thread == threading.get_ident() and opened.handle is None:
                opened.handle = open_range(self._name(opened.what, resumed=True))

    def mark(self, span: RecordedSpan, thread: int, now: int) -> None:
        self._marks.append(Mark(span, thread, now, self.log.position()))
        close_range(open_range(_MARK))

    def enter(self, opened: OpenRange, what: ModuleNode | str, label: Any = None) -> None:
        opened.what, opened.thread = what, threading.get_ident()
        if self.running:
            opened.handle = label or open_range(self._name(what, resumed=False))
        self._open[opened] = None

    def leave(self, opened: OpenRange, label: Any = None) -> None:
        self._open.pop(opened, None)
        if (handle := opened.handle) is not None:
            opened.handle = None
            if handle is not label:
                close_range(handle)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Compilation becomes one event, in place of its thousands on fake tensors."""
        self._compiled = True
        handle = open_range(_COMPILE) if self.running else None
        set_recording_on_this_thread(False)
        try:
            yield
        finally:
            set_recording_on_this_thread(True)
            if handle is not None:
                close_range(handle)

    def stop(self, beside_busy_threads: bool, late_ns: int) -> Chunk:
        """The run has been paused for `late_ns` already."""
        session, self._session, self.running = self._session, None, False
        assert session is not None
        try:
            close_range(open_range(_STOP))
            for opened in reversed(list(self._open)):
                handle, opened.handle = opened.handle, None
                if handle is not None:
                    close_range(handle)
        finally:
            if beside_busy_threads:
                # Let a thread that is writing an event finish before the storage goes.
                session.stop_collecting()
                time.sleep(0.002)
            self._engines.stop()
            log = self.log.stop()
            result = session.stop()
        events, device = self._reader.read(result, session.on_gpu)
        allocations = []
        if self.tracks_memory:
            allocations = list(
                read_allocations(result, threading.get_native_id(), bool(self.watch))
            )
            if self.watch is not None:
                allocations = self.watch.completed(allocations)
        marks, self._marks = self._marks, []
        mark_times = sorted(event.start for event in events if event.signature is self._mark)
        stop = next((event for event in events if event.signature is self._own[_STOP]), None)
        events = [one for one in events if one.signature is not self._mark and one is not stop]
        if stop is not None:
            _end_at_pause(events, stop, late_ns)
        if self._compiled:
            events, self._compiled = _outside_compilation(events), False
        events += self._engines.operators_beneath(events)
        uses_of = partial(tensor_uses, result)
        return Chunk(events, device, allocations, log, marks, mark_times, uses_of)

    def drop_in_child(self) -> None:
        if self._session is not None:
            self.running = False
            self.log.drop()
            self._session.stop_collecting()

    def _name(self, what: ModuleNode | str, resumed: bool) -> str:
        name = self._names.get((what, resumed))
        if name is None:
            name = self._names[what, resumed] = f"dlprof/{len(self._names)}"
            if isinstance(what, str):
                self._own[name] = Signature(what, LABEL, [], resumed=resumed)
            else:
                self._own[name] = Signature(what.path, MODULE, module=what, resumed=resumed)
        return name


def _end_at_pause(events: list[Event], stop: Event, late_ns: int) -> None:
    """A module or label that was cut short must not be charged for the start of the pause."""
    for event in events:
        if event.end >= stop.end and event.thread == stop.thread:
            event.end = max(event.start, stop.start - late_ns)


def _outside_compilation(events: list[Event]) -> list[Event]:
    """Parts of the compiler switch recording back on for their fake tensors."""
    compilations = [event for event in events if event.signature.kind == COMPILE]
    return [
        event
        for event in events
        if not is_compiler_bookkeeping(event.signature)
        and not any(
            c.start < event.start < c.end and c.thread == event.thread for c in compilations
        )
    ]
