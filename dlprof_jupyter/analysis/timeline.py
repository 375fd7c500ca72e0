"""Collects single events compactly, for the timeline and for Chrome traces."""

from array import array
from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd

from dlprof_jupyter.analysis.breakdowns import NS_PER_MS
from dlprof_jupyter.analysis.events import DeviceEvent, Event
from dlprof_jupyter.profiles.tables import from_columns

_Description = tuple[str, str, str | None, str | None, Hashable, int]


class Timeline:
    def __init__(self) -> None:
        self._descriptions: dict[_Description, int] = {}
        self._codes = array("i")
        self._starts = array("d")
        self._lengths = array("d")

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
            self.add(
                (what.name, what.kind, detail, event.phase, event.thread, event.depth),
                event.start - origin,
                event.end - event.start,
            )

    def add_device_events(self, events: Iterable[DeviceEvent], origin: int) -> None:
        for event in events:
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
                **({} if rank is None else {"rank": np.full(len(codes), rank)}),
            },
        )


def busy_time(events: Iterable[DeviceEvent]) -> int:
    """How long at least one of the events was running."""
    busy, reached = 0, None
    for event in sorted(events, key=lambda event: event.start):
        start = event.start if reached is None else max(event.start, reached)
        if event.end > start:
            busy, reached = busy + event.end - start, event.end
    return busy
