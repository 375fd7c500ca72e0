"""Phases for a trace, which unlike a recorded run has no marks of ours."""

from bisect import bisect_right

import numpy as np

from dlprof_jupyter.analysis.events import OP, CallTree, Event

# Where phases overlap in time, on different threads or by nesting, the first of these wins.
_PRIORITY = ("backward", "loss", "forward", "data", "optimizer")
_LONGEST_GLUE_NS = 2_000_000


def infer_phases(tree: CallTree, differentiable: set[Event]) -> None:
    """An operator with no phase is forward if it feeds autograd or leads up to the loss."""
    landmarks = [
        event
        for event in tree.events
        if event.signature.phase in ("data", "loss", "backward", "optimizer")
        and event.phase == event.signature.phase
        and (event.parent is None or event.parent.phase != event.phase)
        and not event.signature.name.startswith("Optimizer.zero_grad")
    ]
    starts = [event.start for event in landmarks]
    trains = any(event.phase == "backward" for event in landmarks)
    has_modules = any(event.signature.module for event in tree.events)
    for event in tree.events:
        if event.phase is not None:
            continue
        if event.top is not None:
            event.phase = event.top.phase
            continue
        index = bisect_right(starts, event.start)
        before = landmarks[index - 1].phase if index else None
        after = landmarks[index].phase if index < len(landmarks) else None
        if event.signature.kind != OP:
            event.phase = "other"
        elif event in differentiable:
            event.phase = "loss" if (before, after) == ("loss", "backward") else "forward"
        else:
            leads_up = after in ("loss", "backward") and before not in ("loss", "backward")
            event.phase = "forward" if not has_modules and (leads_up or not trains) else "other"


def time_by_phase(tree: CallTree, start: int, end: int) -> dict[str, float]:
    """Splits the wall time. A short gap between two events of one phase belongs to it."""
    intervals: dict[str, list[list[int]]] = {phase: [] for phase in _PRIORITY}
    latest = None
    for event in tree.events:
        if event.phase in intervals and (event.parent is None or event.parent.phase != event.phase):
            found = intervals[event.phase]
            reach = _LONGEST_GLUE_NS if latest == event.phase else 0
            if found and event.start - found[-1][1] <= reach:
                found[-1][1] = max(found[-1][1], event.end)
            else:
                found.append([event.start, event.end])
            latest = event.phase
    edges = np.unique([start, end, *(t for found in intervals.values() for i in found for t in i)])
    free = np.diff(edges).astype(float)
    times = {}
    for phase, found in intervals.items():
        # Each phase's edges are in order, so an odd position lies inside one of its intervals.
        inside = np.searchsorted(np.ravel(found), edges[:-1], side="right") % 2 == 1
        times[phase] = float(free[inside].sum())
        free[inside] = 0
    return {**times, "other": float(free.sum())}
