"""Timed events, and how they nest. Times are integer nanoseconds."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec

from dlprof_jupyter.analysis.operator_costs import Cost, operator_cost

OP, LABEL, MODULE, COMPILE = "op", "label", "module", "compile"

# Older traces round times to microseconds, so a child can seem to outlast its parent.
_ROUNDING_NS = 1000

NODE_PREFIX = "autograd::engine::evaluate_function: "
REGION_PREFIX = "Torch-Compiled Region"
# Before torch 1.10 a backward node appeared under its bare name.
_BARE_NODE = re.compile(r"\w+Backward\d*$|torch::autograd::\w+$")
_LOSS_MODULE = re.compile(r"(?<!With)(?<!And)(Loss|Criterion)$")
_LOSS_OP = re.compile(r"aten::(\w*_loss\w*|binary_cross_entropy\w*|kl_div)$")


@dataclass(eq=False, slots=True)
class ModuleNode:
    """A module at one place in the call tree."""

    path: str
    type: str
    parent: "ModuleNode | None" = None
    compiled: bool = False
    is_loss: bool = False
    has_parameters: bool = False
    children: dict[Hashable, "ModuleNode"] = field(default_factory=dict)

    def child(
        self, name: str, type: str, *, compiled: bool = False, has_parameters: bool = False
    ) -> "ModuleNode":
        if (name, type) not in self.children:
            # The root has no path: its children are the outermost modules.
            path, parent = (f"{self.path}.{name}", self) if self.path else (name, None)
            is_loss = not has_parameters and bool(_LOSS_MODULE.search(type))
            node = ModuleNode(path, type, parent, compiled, is_loss, has_parameters)
            self.children[name, type] = node
        return self.children[name, type]


@dataclass(eq=False, slots=True)
class Signature:
    """What the calls of one operator on like inputs share. Compared by identity."""

    name: str
    kind: str = OP
    shapes: Sequence[Any] | None = None
    dtypes: Sequence[str] = ()
    values: Sequence[Any] = ()
    strides: Sequence[Any] = ()
    module: ModuleNode | None = None
    resumed: bool = False
    """The later part of a range that a pause in recording cut; not another call."""
    cost: Cost | None = field(init=False)
    phase: str | None = field(init=False)
    """The phase that the name alone proves."""
    shapes_text: str | None = field(init=False)
    sites: dict[tuple[Any, ...], "Site"] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        inputs = (self.shapes or (), self.dtypes, self.values, self.strides)
        self.cost = operator_cost(self.name, *inputs)
        self.shapes_text = None if self.shapes is None else str(self.shapes)
        if self.module is not None:
            self.phase = "loss" if self.module.is_loss else "forward"
        else:
            self.phase = phase_of_name(self.name)


@dataclass(eq=False, slots=True)
class Site:
    """A signature at one place: inside one operator and module, in one phase."""

    signature: Signature
    parent: "Site | None"
    module: ModuleNode | None
    phase: str | None


@lru_cache(maxsize=4096)
def phase_of_name(name: str) -> str | None:
    if name.startswith("aten::"):
        return "loss" if _LOSS_OP.match(name) and "backward" not in name else None
    if name.startswith(("Optimizer.step#", "Optimizer.zero_grad#")):
        return "optimizer"
    if name.startswith("enumerate(DataLoader)#"):
        return "data"
    if name.startswith(NODE_PREFIX) or _BARE_NODE.match(name):
        return "backward"
    return "forward" if name.startswith(REGION_PREFIX) else None


class Event(msgspec.Struct, gc=False, eq=False):
    signature: Signature
    thread: Hashable
    start: int
    end: int
    link: tuple[Hashable, int] | None = None
    """Autograd's (thread, sequence number): a forward operator and its backward node share it."""
    parent: "Event | None" = None
    depth: int = 0
    children: int = 0
    total: int = 0
    own: int = 0
    """Time outside any child."""
    phase: str | None = None
    module: ModuleNode | None = None
    top: "Event | None" = None
    """The outermost operator around this event, unless it is that operator itself."""
    owns_cost: bool = False
    inside_cost: bool = False
    counted: bool = True
    device: int = 0
    site: Site | None = None
    """That of the row that holds this event's time."""


class DeviceEvent(msgspec.Struct, gc=False):
    """A kernel or a copy on a GPU."""

    name: str
    is_kernel: bool
    stream: str
    start: int
    end: int
    launcher: Event | None = None
    message_bytes: float | None = None


class RuntimeCall(msgspec.Struct, gc=False):
    """A call into the GPU's runtime. What it launched, or waits for, carries the same number."""

    name: str
    thread: Hashable
    start: int
    end: int
    launch: int
    stream: str | None = None
    """The stream that it synchronises or holds back, where that is known."""


class CallTree:
    """Events in order of their start, each linked to the innermost one around it."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.events = sorted(events, key=lambda event: (event.start, -event.end))
        self.threads: dict[Hashable, list[Event]] = defaultdict(list)
        for event in self.events:
            self.threads[event.thread].append(event)
        self._starts: dict[Hashable, list[int]] = {}
        for in_thread in self.threads.values():
            _nest(in_thread)

    def around(self, thread: Hashable, start: int, end: int | None = None) -> Event | None:
        """The innermost event of `thread` that holds the whole interval."""
        if thread not in self.threads:
            return None
        if thread not in self._starts:
            self._starts[thread] = [event.start for event in self.threads[thread]]
        index = bisect_right(self._starts[thread], start) - 1
        event = self.threads[thread][index] if index >= 0 else None
        while event is not None and event.end < (start if end is None else end):
            event = event.parent
        return event

    def operator_around(self, thread: Hashable, start: int, end: int | None = None) -> Event | None:
        event = self.around(thread, start, end)
        while event is not None and event.signature.kind != OP:
            event = event.parent
        return event


def _nest(events: list[Event]) -> None:
    parent: Event | None = None
    for event in events:
        # Ranges can overlap without nesting: old releases start a label inside the operator
        # that opens it. The earlier range is then no parent, and gives up the time they share.
        shared_from = event.start
        event.total = event.end - event.start
        while parent is not None and (parent.end <= event.start or parent.end < event.end):
            if parent.end > event.start:
                if event.end - parent.end <= min(_ROUNDING_NS, parent.end - event.start):
                    event.end = parent.end
                    break
                parent.own -= parent.end - shared_from
                shared_from = parent.end
            parent = parent.parent
        event.own = event.end - event.start
        if parent is not None:
            event.parent, event.depth = parent, parent.depth + 1
            parent.children += 1
            parent.own -= event.end - shared_from
        if event.signature.kind == COMPILE:
            while parent is not None:
                parent.total -= event.total
                parent = parent.parent
        parent = event
