"""Cuts the recorded events of one rank into tasks, which cover each thread without a hole."""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from dlprof_jupyter.analysis.step_times import main_steps
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.simulation.dependencies import CLOSE_MS, Timed
from dlprof_jupyter.simulation.kernel_models import tensors_of
from dlprof_jupyter.simulation.tasks import (
    ACCUMULATE,
    GLOO_LANE,
    HOST,
    SPARSE_ALL_REDUCE,
    Operator,
    Task,
    collective_kind,
)

_HOST_KINDS = ("op", "label", "module", "runtime")
_ROUNDING_MS = 1e-6
_LAUNCH_MS = 0.005
# These calls carry the number of the launch that they wait for.
_WAITS = re.compile("Synchronize|WaitEvent")


@dataclass(eq=False)
class _Node:
    """An operator or a call into the GPU's runtime, with those inside it."""

    event: Any
    path: tuple[str, ...]
    inner: "list[_Node]" = field(default_factory=list)


def of_rank(table: pd.DataFrame, rank: int | None) -> pd.DataFrame:
    return table if rank is None else table[table["rank"].eq(rank).fillna(False)]


def ranks_of(profile: ProfileData) -> list[int | None]:
    return [int(rank) for rank in sorted(profile.events["rank"].dropna().unique())] or [None]


def whole_steps(profile: ProfileData, rank: int | None) -> pd.DataFrame:
    """The steps whose events were kept, after warm-up if there are any such."""
    steps = main_steps(of_rank(profile.steps, rank))
    starts = of_rank(profile.events, rank)["start_ms"].sort_values().to_numpy()
    ends = steps["start_ms"] + steps["total_ms"]
    has_events = starts.searchsorted(ends) > starts.searchsorted(steps["start_ms"])
    steps = steps[steps["recorded"] & has_events]
    return steps if steps["warmup"].all() else steps[~steps["warmup"]]


def whole_run(profile: ProfileData, rank: int | None) -> pd.DataFrame:
    """All of a rank's events as one step."""
    events = of_rank(profile.events, rank)
    start, end = events["start_ms"].min(), (events["start_ms"] + events["total_ms"]).max()
    return pd.DataFrame({"step": [0], "start_ms": start, "total_ms": end - start})


class StepReader:
    """Reads the time from `start` to `end`, and the device work that reaches into it."""

    def __init__(self, profile: ProfileData, rank: int | None, start: float, end: float) -> None:
        events = of_rank(profile.events, rank)
        events = events.assign(end_ms=events["start_ms"] + events["total_ms"])
        events = events[events["end_ms"] >= start].sort_values(["start_ms", "depth"])
        host = events[events["kind"].isin(_HOST_KINDS) & (events["start_ms"] < end)]
        self._events: list[Any] = list(host[host["end_ms"] > start].itertuples())
        device = events[events["kind"].isin(("kernel", "copy"))]
        calls = events[events["kind"] == "runtime"]
        calls = calls[~calls["name"].str.contains(_WAITS, na=False)]
        later = calls["launch"][calls["start_ms"] >= end]
        is_ours = device["launch"].isin(calls["launch"][calls["start_ms"] < end].dropna())
        # A stream runs in order, so what precedes our last kernel was launched by then too.
        last = device["start_ms"].where(is_ours).groupby(device["thread"], observed=True)
        reach = last.transform("max").fillna(end).clip(lower=end)
        is_earlier = (device["start_ms"] < reach) & ~device["launch"].isin(later.dropna())
        self._device: list[Any] = list(device[is_ours | is_earlier].itertuples())
        self._launched = {event.launch: event for event in reversed(self._device)}
        self._launched.pop(pd.NA, None)
        ops = of_rank(profile.ops, rank)
        self._costs = {
            (op.name, op.shapes): (op.flops / op.calls, op.bytes / op.calls)  # type: ignore[operator]
            for op in ops[ops["calls"] > 0].itertuples()
        }
        self.on_gpu = bool((profile.events["kind"] == "kernel").any())
        self._start, self._end, self._has_no_steps = start, end, profile.steps.empty
        self._timed: list[Timed] = []
        self._launches: dict[Any, tuple[Timed, Task]] = {}
        self._c10d: list[Timed] = []

    def read(self) -> list[Timed]:
        gloo = self._named("gloo:")
        apart = {one.thread for one in gloo} - {one.thread for one in self._named("c10d::")}
        threads = defaultdict(list)
        for event in self._events:
            threads[event.thread].append(event)
        main = max(threads, key=lambda name: _claim_to_be_main(threads[name]), default=HOST)
        self._loading, self._sized = self._named("enumerate(DataL"), self._named("nccl:")
        self._read_thread(threads.pop(main, []), HOST)
        # A trace without steps ends with its device's work, whether or not the host awaited it.
        self._overhead("drain" if self._has_no_steps else "T1", self._end, Task("overhead", ""))
        for name, events in threads.items():
            # NCCL's watchdog only looks on.
            if name not in apart and any(
                one.kind == "op" or self._first_launched(one) for one in events
            ):
                self._read_thread(events, f"thread {name}")
        return [*self._timed, *self._on_streams(), *self._on_gloo(gloo)]

    def _named(self, prefix: str) -> list[Any]:
        return [event for event in self._events if event.name.startswith(prefix)]

    def _first_launched(self, call: Any) -> Any:
        return None if _WAITS.search(call.name) else self._launched.get(call.launch)

    def _read_thread(self, events: list[Any], lane: str) -> None:
        self._reached = self._start
        self._starts = [event.start_ms for event in events if event.kind != "runtime"]
        for node in _outermost(events):
            event = node.event
            phase = event.phase if isinstance(event.phase, str) else "other"
            top = Task("overhead", "", lane=lane, path=node.path, top=event.Index, phase=phase)
            self._overhead("T1", event.start_ms, top)
            self._calls = 0
            self._read_node(node, top, top)
            # Compiled code launches from outside any operator, so nothing lies before or after.
            if self.on_gpu and event.kind == "op":
                self._overhead("T3" if self._calls else "T5", event.end_ms, top)

    def _read_node(self, node: _Node, top: Task, owner: Task) -> None:
        """`owner` is the innermost operator with shapes, to which a kernel is charged."""
        event = node.event
        if event.kind == "runtime":
            if len(node.path) > 1:
                self._overhead("T5" if self._calls else "T2", event.start_ms, top)
            self._read_call(event, top, replace(owner, path=node.path))
            return
        shapes = event.detail if isinstance(event.detail, str) else ""
        operator = Operator(event.name, shapes, *self._costs.get((event.name, shapes), ()))
        own = replace(top, kind="work", name=event.name, path=node.path)
        own.operator, own.call = operator, event.Index
        if tensors_of(shapes) or not (owner.operator and tensors_of(owner.operator.shapes)):
            owner = own
        if self.on_gpu and event.name == ACCUMULATE:
            # It may launch nothing, but it says when a gradient is ready, and how large.
            self._add(own, self._reached)
        for place, inner in enumerate([*node.inner, None]):
            if not self.on_gpu:
                until = inner.event.start_ms if inner else event.end_ms
                piece = self._add(replace(own, resumed=place > 0), until)
                if not place and event.name.startswith("c10d::"):
                    self._c10d.append(replace(piece, start=event.start_ms, launch=piece))
            if inner:
                self._read_node(inner, top, owner)

    def _read_call(self, event: Any, top: Task, owner: Task) -> None:
        first = self._first_launched(event)
        blocks = (
            first is not None
            and "Memcpy" in event.name
            and ("Pageable" in first.name or "Async" not in event.name)
            and first.start_ms < event.end_ms
        )
        until = min(event.start_ms + _LAUNCH_MS, event.end_ms) if blocks else event.end_ms
        call = self._overhead("T4", until, top)
        if first:
            self._launches[event.launch] = call, owner
        if blocks:
            call = self._add(replace(top, name="copy"), event.end_ms)
        call.call, call.launches = event, bool(first) and not blocks
        self._calls += 1

    def _overhead(self, name: str, until: float, top: Task) -> Timed:
        start = self._reached
        nested = max(0, bisect_left(self._starts, until) - bisect_left(self._starts, start))
        task = replace(top, name=name, nested=nested)
        if name == "T1":
            shared = (min(until, one.end_ms) - max(start, one.start_ms) for one in self._loading)
            if sum(ms for ms in shared if ms > 0) > (until - start) / 2 > 0:
                task.phase = "data"
        return self._add(task, until)

    def _add(self, task: Task, until: float) -> Timed:
        start, self._reached = self._reached, min(max(self._reached, until), self._end)
        self._timed.append(Timed(task, start, self._reached, self._reached))
        return self._timed[-1]

    def _on_streams(self) -> list[Timed]:
        # A kernel whose launch is unknown is taken to serve the same operator as its namesakes.
        owners = {
            event.name: replace(self._launches[event.launch][1], top=-1)
            for event in self._device
            if event.launch in self._launches
        }
        streams = defaultdict(list)
        for event in self._device:
            launch, owner = self._launches.get(event.launch) or (None, owners.get(event.name))
            owner = owner or Task("work", "")
            task = replace(owner, kind=event.kind, name=event.name, lane=event.thread)
            if launch is None:
                task.call = -event.Index - 2
            if kind := collective_kind(event.name):
                size, time = event.message_bytes, launch.end if launch else math.nan
                for label in (one for one in self._sized if one.start_ms <= time <= one.end_ms):
                    kind = collective_kind(label.name) or kind
                    size = size if size > 0 else label.message_bytes
                task = replace(task, kind="collective", name=kind, message_bytes=size)
                task.operator = None
            timed = Timed(task, event.start_ms, event.end_ms, launch=launch, call=event)
            streams[event.thread].append(timed)
        return [one for stream in streams.values() for one in self._ordered(stream)]

    def _on_gloo(self, labels: list[Any]) -> list[Timed]:
        """gloo's threads share one link, so time in which collectives overlap counts once."""
        stream: list[Timed] = []
        for label in labels:
            kind = collective_kind(label.name) or "other"
            # A sparse gradient is recorded with the shape of its whole table.
            size = math.nan if kind == SPARSE_ALL_REDUCE else label.message_bytes
            task = Task("collective", kind, lane=GLOO_LANE, message_bytes=size)
            start = max(label.start_ms, stream[-1].end if stream else -math.inf)
            stream.append(Timed(task, start, max(start, label.end_ms)))
            if self._c10d and self._c10d[0].start <= label.start_ms:
                call = self._c10d.pop(0)
                stream[-1].launch, task.top, task.path = call.launch, call.task.top, call.task.path
        return self._ordered(stream)

    def _ordered(self, stream: list[Timed]) -> list[Timed]:
        """Work is issued at its launch. Without one: with the work that it queued behind, or else
        as it starts; but no later than the next launch on its stream.
        """
        latest = self._end
        for one in reversed(stream):
            latest = one.launch.end if one.launch else min(latest, one.start)
            one.issued = latest
        issued, reached = -math.inf, self._start
        for one in stream:
            if one.launch or one.start > reached + CLOSE_MS:
                issued = max(issued, one.issued)
            one.issued, reached = issued, max(reached, one.end)
        return stream


def _claim_to_be_main(events: list[Any]) -> tuple[bool, int, int]:
    calls = [event for event in events if event.kind in ("op", "runtime")]
    steps = bool(calls) and any(event.name.startswith("ProfilerStep") for event in events)
    phases = ("forward", "loss", "optimizer")
    return steps, sum(str(event.phase) in phases for event in calls), len(calls)


def _outermost(events: list[Any]) -> list[_Node]:
    tops: list[_Node] = []
    stack: list[_Node] = []
    for event in events:
        if event.kind not in ("op", "runtime"):
            continue
        while stack and (
            stack[-1].event.end_ms < event.start_ms + _ROUNDING_MS
            or stack[-1].event.kind == "runtime"
        ):
            stack.pop()
        node = _Node(event, (*(stack[-1].path if stack else ()), event.name))
        (stack[-1].inner if stack else tops).append(node)
        stack.append(node)
    return tops
