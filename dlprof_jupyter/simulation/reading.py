"""Turns the recorded steps of one rank into programs. Timestamps give the order and go no further,
except as the lengths of overheads, which `Overheads.applied` replaces.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from dlprof_jupyter.analysis.events import NODE_PREFIX
from dlprof_jupyter.analysis.step_times import main_steps
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.simulation.kernel_models import tensors_of
from dlprof_jupyter.simulation.tasks import (
    ACCUMULATE,
    EVERY_LANE,
    SPARSE_ALL_REDUCE,
    Operator,
    Program,
    Task,
    collective_kind,
)

GLOO_LANE = "gloo"
_HOST_KINDS = ("op", "label", "module", "runtime")
# Older traces round to microseconds.
_ROUNDING_MS = 1e-6
# A shorter gap on the CPU is Python at work, even while a collective runs.
_SHORTEST_WAIT_MS = 0.2


@dataclass(eq=False)
class _Node:
    """An operator or a call into the GPU's runtime, with those inside it."""

    event: Any
    path: tuple[str, ...]
    inner: "list[_Node]" = field(default_factory=list)

    @property
    def start(self) -> float:
        return float(self.event.start_ms)

    @property
    def end(self) -> float:
        return float(self.event.start_ms + self.event.total_ms)

    def walk(self, around: "tuple[_Node, ...]" = ()) -> "Iterator[tuple[_Node, tuple[_Node, ...]]]":
        yield self, around
        for node in self.inner:
            yield from node.walk((*around, self))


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


class StepReader:
    def __init__(self, profile: ProfileData, rank: int | None) -> None:
        events = of_rank(profile.events, rank)
        self._host = events[events["kind"].isin(_HOST_KINDS)].sort_values(["start_ms", "depth"])
        self._launched = defaultdict(list)
        event: Any
        for event in events[events["kind"].isin(("kernel", "copy"))].itertuples():
            if not pd.isna(event.launch):
                self._launched[event.launch].append(event)
        ops = of_rank(profile.ops, rank)
        self._costs = {
            (op.name, op.shapes): (op.flops / op.calls, op.bytes / op.calls)  # type: ignore[operator]
            for op in ops[ops["calls"] > 0].itertuples()
        }
        self.on_gpu = bool(self._launched)

    def program(self, start: float, end: float) -> Program:
        host = self._host
        events: list[Any] = list(host[host["start_ms"].between(start, end, "left")].itertuples())
        gloo = [event for event in events if event.name.startswith("gloo:")]
        apart = {event.thread for event in gloo} - {
            event.thread for event in events if event.name.startswith("c10d::")
        }
        events = [event for event in events if event.thread not in apart]
        self._starts = [event.start_ms for event in events if event.kind != "runtime"]
        self._loading = [event for event in events if event.name.startswith("enumerate(DataL")]
        self._sized = [event for event in events if event.name.startswith("nccl:")]
        self._gloo = _one_at_a_time(gloo)
        self._unlaunched = list(self._gloo)
        program: Program = []
        reached, previous = start, ""
        for top, node in enumerate(_outermost(events)):
            common: dict[str, Any] = {"path": node.path, "top": top, "phase": _phase(node.event)}
            program.append(self._overhead("T1", reached, node.start, previous, common))
            tasks = self._launches(node, common) if self.on_gpu else self._work(node, common)
            program += tasks
            reached, previous = max(reached, node.end), node.event.name
        program.append(self._overhead("T1", reached, end, previous, {}))
        return _streams_resolved(program) if self.on_gpu else _with_gloo_waits(program)

    def _overhead(
        self, name: str, start: float, end: float, context: str, common: dict[str, Any]
    ) -> Task:
        ms = max(0.0, end - start)
        nested = max(0, bisect_left(self._starts, end) - bisect_left(self._starts, start))
        if ms > _SHORTEST_WAIT_MS:
            ms -= min(ms, _overlap(self._gloo, start, end))
        if name == "T1" and _overlap(self._loading, start, end) > ms / 2:
            common = {**common, "phase": "data"}
        return Task("overhead", name, ms, context=context, nested=nested, **common)

    def _launches(self, top: _Node, common: dict[str, Any]) -> Iterator[Task]:
        reached, count = top.start, 0
        # Compiled code launches from outside any operator, so nothing lies before or after.
        in_operator = top.event.kind != "runtime"
        for node, around in top.walk():
            if node.event.name == ACCUMULATE:
                # It may launch nothing, but it says when a gradient is ready, and how large.
                yield Task("work", ACCUMULATE, operator=self._operator(node.event), **common)
            if node.event.kind != "runtime":
                continue
            if in_operator:
                name = "T5" if count else "T2"
                yield self._overhead(name, reached, node.start, str(count), common)
            call, launched = node.event.name, self._launched.get(node.event.launch, ())
            blocks = "Synchronize" in call or any(_blocks(call, one.name) for one in launched)
            # The length of a call that blocks is a wait, which the simulation has to find itself.
            ms = math.nan if blocks else node.event.total_ms
            yield Task("overhead", "T4", ms, context=call, **common)
            for event in launched:
                yield self._device_task(event, node, around, common)
            if "WaitEvent" in call:
                yield Task("wait", call, **common)
            elif "DeviceSynchronize" in call:
                yield Task("sync", call, lane=EVERY_LANE, **common)
            elif blocks and "EventSynchronize" not in call:
                yield Task("sync", call, lane="", **common)
            reached, count = node.end, count + 1
        if in_operator:
            yield self._overhead("T3" if count else "T5", reached, top.end, "end", common)

    def _device_task(
        self, event: Any, launch: _Node, around: tuple[_Node, ...], common: dict[str, Any]
    ) -> Task:
        task = Task(event.kind, event.name, event.total_ms, event.thread, **common)
        task = replace(task, path=launch.path)
        if kind := collective_kind(event.name):
            label = next((one for one in self._sized if _holds(one, launch.start)), None)
            size = event.message_bytes
            if label is not None:
                kind = collective_kind(label.name) or kind
                size = size if size > 0 else label.message_bytes
            return replace(task, kind="collective", name=kind, message_bytes=size)
        shaped = [node for node in around if tensors_of(str(node.event.detail))]
        if not around:
            return task
        owner = (shaped or around)[-1]
        return replace(task, operator=self._operator(owner.event), call=owner.event.Index)

    def _work(self, top: _Node, common: dict[str, Any]) -> Iterator[Task]:
        for node, _ in top.walk():
            event = node.event
            own = max(0.0, event.total_ms - sum(inner.event.total_ms for inner in node.inner))
            task = Task("work", event.name, own, operator=self._operator(event), **common)
            yield replace(task, path=node.path, call=event.Index)
            if event.name.startswith("c10d::") and self._unlaunched:
                label = self._unlaunched.pop(0)
                kind = collective_kind(label.name) or "other"
                # A sparse gradient is recorded with the shape of its whole table.
                size = math.nan if kind == SPARSE_ALL_REDUCE else label.message_bytes
                yield Task(
                    "collective", kind, label.total_ms, GLOO_LANE, message_bytes=size, **common
                )

    def _operator(self, event: Any) -> Operator:
        shapes = event.detail if isinstance(event.detail, str) else ""
        return Operator(event.name, shapes, *self._costs.get((event.name, shapes), ()))


def _outermost(events: list[Any]) -> list[_Node]:
    """Autograd's thread runs while the main one waits, so all threads make one sequence."""
    tops: list[_Node] = []
    stacks: dict[str, list[_Node]] = defaultdict(list)
    for event in events:
        if event.kind not in ("op", "runtime"):
            continue
        stack = stacks[event.thread]
        while stack and (
            stack[-1].end < event.start_ms + _ROUNDING_MS or stack[-1].event.kind == "runtime"
        ):
            stack.pop()
        node = _Node(event, (*(stack[-1].path if stack else ()), event.name))
        (stack[-1].inner if stack else tops).append(node)
        stack.append(node)
    return tops


def _one_at_a_time(labels: list[Any]) -> list[Any]:
    """gloo's threads share one link, so time in which collectives overlap counts once."""
    reached, apart = -math.inf, []
    for label in labels:
        start = max(reached, label.start_ms)
        reached = max(start, label.start_ms + label.total_ms)
        apart.append(label._replace(start_ms=start, total_ms=reached - start))
    return apart


def _phase(event: Any) -> str:
    return event.phase if isinstance(event.phase, str) else "other"


def _holds(event: Any, time: float) -> bool:
    return bool(event.start_ms <= time <= event.start_ms + event.total_ms)


def _overlap(events: list[Any], start: float, end: float) -> float:
    shared = (min(end, one.start_ms + one.total_ms) - max(start, one.start_ms) for one in events)
    return float(sum(ms for ms in shared if ms > 0))


def _blocks(call: str, launched: str) -> bool:
    return "Memcpy" in call and ("Pageable" in launched or "Async" not in call)


def _streams_resolved(program: Program) -> Program:
    """The stream that is synchronised is the last one used. A collective implies its own waits."""
    resolved: Program = []
    lane, waits = EVERY_LANE, list[int]()
    for task in program:
        if task.kind == "wait":
            waits.append(len(resolved))
        elif task.kind == "collective":
            for index in reversed(waits):
                if resolved[index].top == task.top:
                    del resolved[index]
            waits = []
        elif task.kind in ("kernel", "copy"):
            lane, waits = task.lane, []
        resolved.append(replace(task, lane=lane) if task.kind == "sync" and not task.lane else task)
    return resolved


def end_of_backward(program: Program) -> int:
    """The place after the last task of autograd's last node."""
    starts = (NODE_PREFIX, ACCUMULATE)
    nodes = (n for n, task in enumerate(program) if task.path and task.path[0].startswith(starts))
    return max(nodes, default=len(program) - 1) + 1


def _with_gloo_waits(program: Program) -> Program:
    """DDP awaits its gradients when backward ends; any other collective is awaited at once."""
    wait, last = Task("sync", "wait", lane=GLOO_LANE), end_of_backward(program)
    waiting: Program = []
    for place, task in enumerate(program, 1):
        waiting.append(task)
        if place == last or (task.kind == "collective" and NODE_PREFIX not in task.path[0]):
            waiting.append(wait)
    return waiting
