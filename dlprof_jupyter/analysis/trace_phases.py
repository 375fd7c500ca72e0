"""Phases for a trace, which unlike a recorded run has no marks of ours."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import numpy as np

from dlprof_jupyter.analysis.events import OP, CallTree, Event

# Where phases overlap in time, on different threads or by nesting, the first of these wins.
_PRIORITY = ("backward", "loss", "forward", "data", "optimizer")
_LONGEST_GLUE_NS = 2_000_000
# No optimizer calls these itself.
_LAYER = re.compile(r"aten::(linear|conv\w*|embedding\w*|(batch|layer|group)_norm|lstm|gru)$")

Closures = dict[Event, list[tuple[int, int]]]
"""For an optimizer's step, the stretches in which it ran the user's closure."""


def infer_phases(tree: CallTree, differentiable: set[Event]) -> Closures:
    """An operator with no phase is forward if it feeds autograd or leads up to the loss."""
    closures = _release_closures(tree)
    landmarks = [
        (event.start, event.phase)
        for event in tree.events
        if event.signature.phase in ("data", "loss", "backward", "optimizer")
        and event.phase == event.signature.phase
        and (event.parent is None or event.parent.phase != event.phase)
        and not event.signature.name.startswith("Optimizer.zero_grad")
    ]
    landmarks += [(start, "optimizer") for runs in closures.values() for start, _ in runs]
    landmarks.sort(key=lambda landmark: landmark[0])
    starts = [start for start, _ in landmarks]
    trains = any(phase == "backward" for _, phase in landmarks)
    has_modules = any(event.signature.module for event in tree.events)
    for event in tree.events:
        if event.phase is not None:
            continue
        if event.top is not None:
            event.phase = event.top.phase
            continue
        index = bisect_right(starts, event.start)
        before = landmarks[index - 1][1] if index else None
        after = landmarks[index][1] if index < len(landmarks) else None
        if event.signature.kind != OP:
            event.phase = "other"
        elif event in differentiable:
            event.phase = "loss" if (before, after) == ("loss", "backward") else "forward"
        else:
            leads_up = after in ("loss", "backward") and before not in ("loss", "backward")
            event.phase = "forward" if not has_modules and (leads_up or not trains) else "other"
    return closures


def _release_closures(tree: CallTree) -> Closures:
    """Takes the optimizer's phase from what its closure ran, which is all of a Lightning step."""
    starts = [event.start for event in tree.events]
    closures: Closures = {}
    reached = None
    for index, step in enumerate(tree.events):
        if not step.signature.name.startswith("Optimizer.step#"):
            continue
        if reached is not None and step.end <= reached:
            continue
        reached = step.end
        # A GPU's backward pass runs on another thread.
        inside = [
            event
            for event in tree.events[index + 1 : bisect_left(starts, step.end)]
            if event.thread == step.thread or event.phase == "backward"
        ]
        if stretches := list(_closure_runs(step, inside)):
            closures[step] = stretches
        edges = [time for stretch in stretches for time in stretch]
        clearing_until = step.start
        for event in inside:
            if event.signature.name.startswith("Optimizer.zero_grad"):
                clearing_until = max(clearing_until, event.end)
            in_closure = bisect_right(edges, event.start) % 2 == 1
            if in_closure and event.phase == "optimizer" and event.start >= clearing_until:
                event.phase = None
    return closures


def _closure_runs(step: Event, inside: list[Event]) -> Iterator[tuple[int, int]]:
    """A run lasts from the first sign of a model to the end of its backward pass.

    L-BFGS makes several, and others move the weights before theirs.
    """
    begin = end = None
    may_lead, differentiated = True, False
    for event in inside:
        name = event.signature.name
        is_model = event.phase != "optimizer" or bool(_LAYER.match(name))
        if is_model or event.link is not None:
            # Autograd numbers an operator only where gradients are on, as they are in a closure.
            if begin is None:
                begin = step.start if may_lead else event.start
            if is_model:
                end = event.end if end is None else max(end, event.end)
                differentiated = event.phase == "backward"
        elif event.signature.kind == OP and event.top is None:
            may_lead &= not name.endswith("_")
            if differentiated and begin is not None and end is not None and event.start >= end:
                yield begin, end
                begin = end = None
                may_lead = differentiated = False
    if begin is not None and end is not None:
        yield begin, min(end, step.end)


def _spans(tree: CallTree, closures: Closures) -> Iterator[tuple[int, int, str]]:
    for event in tree.events:
        if event in closures:
            edges = [event.start, *(time for run in closures[event] for time in run), event.end]
            own = zip(edges[::2], edges[1::2], strict=True)
            yield from ((start, end, "optimizer") for start, end in own if end > start)
        elif event.phase in _PRIORITY and (
            event.parent is None
            or event.parent.phase != event.phase
            or event.signature.name.startswith("Optimizer.zero_grad")
        ):
            yield event.start, event.end, event.phase


def time_by_phase(tree: CallTree, closures: Closures, start: int, end: int) -> dict[str, float]:
    """Splits the wall time. A short gap between two events of one phase belongs to it."""
    intervals: dict[str, list[list[int]]] = {phase: [] for phase in _PRIORITY}
    latest = None
    for begins, ends, phase in sorted(_spans(tree, closures), key=lambda span: span[0]):
        found = intervals[phase]
        reach = _LONGEST_GLUE_NS if latest == phase else 0
        if found and begins - found[-1][1] <= reach:
            found[-1][1] = max(found[-1][1], ends)
        else:
            found.append([begins, ends])
        latest = phase
    edges = np.unique([start, end, *(t for found in intervals.values() for i in found for t in i)])
    free = np.diff(edges).astype(float)
    times = {}
    for phase, found in intervals.items():
        # Each phase's edges are in order, so an odd position lies inside one of its intervals.
        inside = np.searchsorted(np.ravel(found), edges[:-1], side="right") % 2 == 1
        times[phase] = float(free[inside].sum())
        free[inside] = 0
    return {**times, "other": float(free.sum())}
