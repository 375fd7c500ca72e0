"""Collects single events compactly, for the timeline and for Chrome traces."""

from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from math import prod

import numpy as np
import pandas as pd

from dlprof_jupyter.analysis.breakdowns import NS_PER_MS
from dlprof_jupyter.analysis.call_placement import TiedCall, placed
from dlprof_jupyter.analysis.events import CallTree, DeviceEvent, Event, RuntimeCall, Signature
from dlprof_jupyter.base.dtypes import item_bytes
from dlprof_jupyter.profiles.tables import from_columns

_Description = tuple[str, str, str | None, str | None, Hashable, int]


class Timeline:
    def __init__(self) -> None:
        self._descriptions: dict[_Description, int] = {}
        self._codes = array("i")
        self._starts = array("d")
        self._lengths = array("d")
        # Few events have these, so they are kept by the event's place.
        self._launches: dict[int, float | None] = {}
        self._messages: dict[int, float | None] = {}

    def __len__(self) -> int:
        return len(self._codes)

    def add(self, description: _Description, start: float, length: float) -> None:
        """`description` is name, kind, detail, phase, thread and depth."""
        self._codes.append(self._descriptions.setdefault(description, len(self._descriptions)))
        self._starts.append(start)
        self._lengths.append(length)

    def add_events(self, events: Iterable[Event], origin: int) -> None:
        for event in events:
            what = event.signature
            detail = what.module.type if what.module else what.shapes_text
            if what.name.startswith(("gloo:", "nccl:")):
                self._messages[len(self)] = _input_bytes(what)
            self.add(
                (what.name, what.kind, detail, event.phase, event.thread, event.depth),
                event.start - origin,
                event.end - event.start,
            )

    def add_library_calls(
        self, calls: Sequence[TiedCall], events: Iterable[Event], origin: int
    ) -> None:
        for call, op, length, start in placed(calls, events):
            detail = f"{call.implementation} {call.problem}"
            description = (call.kind, call.library, detail, op.phase, op.thread, op.depth + 1)
            self.add(description, (start or 0) - origin, length)

    def add_runtime_call(self, call: RuntimeCall, tree: CallTree, origin: int) -> None:
        around = tree.around(call.thread, (call.start + call.end) // 2)
        phase, depth = (around.phase, around.depth + 1) if around else (None, 0)
        self._launches[len(self)] = call.launch
        description = (call.name, "runtime", call.stream, phase, call.thread, depth)
        self.add(description, call.start - origin, call.end - call.start)

    def add_device_events(
        self, events: Iterable[DeviceEvent], origin: int, launches: Mapping[int, int] | None = None
    ) -> None:
        """`launches` gives the number of the runtime call, by an event's place in `events`."""
        for place, event in enumerate(events):
            self._launches[len(self)] = launches.get(place) if launches else None
            self._messages[len(self)] = event.message_bytes
            op = event.launcher
            name, phase = (op.signature.name, op.phase) if op else (None, None)
            self.add(
                (event.name, "kernel" if event.is_kernel else "copy", name, phase, event.stream, 0),
                event.start - origin,
                event.end - event.start,
            )

    def table(self, rank: int | None = None) -> pd.DataFrame:
        if not self:
            return from_columns("events", {})
        order = np.argsort(self._starts, kind="stable")
        codes = np.asarray(self._codes)[order]
        names, kinds, details, phases, threads, depths = zip(*self._descriptions, strict=True)
        return from_columns(
            "events",
            {
                "name": pd.Categorical(names)[codes],
                "kind": pd.Categorical(kinds)[codes],
                "detail": pd.Categorical(details)[codes],
                "phase": pd.Categorical(phases)[codes],
                "thread": pd.Categorical([str(thread) for thread in threads])[codes],
                "depth": np.array(depths)[codes],
                "start_ms": np.asarray(self._starts)[order] / NS_PER_MS,
                "total_ms": np.asarray(self._lengths)[order] / NS_PER_MS,
                **self._sparse_columns(order),
                **({} if rank is None else {"rank": np.full(len(codes), rank)}),
            },
        )

    def _sparse_columns(self, order: np.ndarray) -> dict[str, object]:
        def spread(values: dict[int, float | None]) -> np.ndarray:
            column = np.full(len(order), np.nan)
            column[list(values)] = np.array(list(values.values()), float)
            return np.take(column, order)

        launches = spread(self._launches)
        numbers = pd.arrays.IntegerArray(
            np.nan_to_num(launches).astype("int64"), np.isnan(launches)
        )
        return {"launch": numbers, "message_bytes": spread(self._messages)}


def _input_bytes(label: Signature) -> float | None:
    with suppress(TypeError, KeyError, ValueError, OverflowError):
        inputs = zip(label.shapes or (), label.dtypes, strict=True)
        sizes = [prod(map(float, shape)) * item_bytes(dtype) for shape, dtype in inputs]
        return sum(sizes) if sizes else None
    return None


def busy_time(events: Iterable[DeviceEvent]) -> int:
    """How long at least one of the events was running."""
    busy, reached = 0, None
    for event in sorted(events, key=lambda event: event.start):
        start = event.start if reached is None else max(event.start, reached)
        if event.end > start:
            busy, reached = busy + event.end - start, event.end
    return busy
