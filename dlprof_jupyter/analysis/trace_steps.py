"""Steps for a trace: which ranges are steps at all, and how many samples each took."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from dlprof_jupyter.analysis.breakdowns import NS_PER_MS
from dlprof_jupyter.analysis.events import OP, CallTree, Event, Signature
from dlprof_jupyter.analysis.step_ends import closing_updates
from dlprof_jupyter.profiles.tables import from_rows

_CONVOLUTION = re.compile(r"aten::conv(_transpose)?[123]d$|aten::convolution$")
_RECURRENT = re.compile(r"aten::(lstm|gru|rnn_tanh|rnn_relu)$")
# Which argument holds the batch.
_DENSE = {"aten::linear": 0, "aten::addmm": 1, "aten::embedding": 1}


class Range(NamedTuple):
    number: int | None
    start: int
    end: int


def step_table(
    marked: list[Range], tree: CallTree, launches: list[int], origin: int, rank: int | None
) -> pd.DataFrame:
    """`marked` are torch's `ProfilerStep` ranges, and `launches` the times of launches on a GPU."""
    ranges = sorted(marked or _optimizer_steps(tree), key=lambda step: step.start)
    starts, launches = [event.start for event in tree.events], sorted(launches)
    contents = [
        _StepContent(
            tree.events[bisect_left(starts, start) : bisect_left(starts, end)],
            bisect_left(launches, end) - bisect_left(launches, start),
        )
        for _, start, end in ranges
    ]
    # torch opens a range at each `step()`, so one holds what follows the loop or leads up to it.
    for end in (-1, 0):
        others = contents[:-1] if end else contents[1:]
        if marked and others and _is_leftover(contents[end], others):
            del ranges[end], contents[end]
    rows = [
        {
            "step": index if number is None else number,
            "start_ms": (start - origin) / NS_PER_MS,
            "total_ms": (end - start) / NS_PER_MS,
            "recorded": True,
            "warmup": number is None and index == 0,
            "kind": "train" if number is None else "manual",
            "samples": _samples(contents[index].work),
            "rank": rank,
        }
        for index, (number, start, end) in enumerate(ranges)
    ]
    return from_rows("steps", rows)


class _StepContent:
    def __init__(self, events: list[Event], launches: int) -> None:
        # A loop ends by asking its loader for one batch more.
        self.work = [
            event
            for event in events
            if event.phase != "data" and not event.signature.name.startswith("ProfilerStep")
        ]
        self.size = len(self.work) + launches
        self.trains = any(event.phase == "backward" for event in self.work)


def _is_leftover(step: _StepContent, others: list[_StepContent]) -> bool:
    working = [other for other in others if other.size]
    if not working:
        return False
    if not step.trains and len(working) > 1 and all(other.trains for other in working):
        return True
    fewest = min(other.size for other in working)
    if step.trains or step.size >= fewest / 2:
        return False
    times: Counter[str] = Counter()
    for event in working[len(working) // 2].work:
        if event.signature.kind == OP:
            times[event.signature.name] += event.own + event.device
    costliest = max(times, key=times.__getitem__, default=None)
    return all(event.signature.name != costliest for event in step.work)


def _optimizer_steps(tree: CallTree) -> list[Range]:
    """For a trace made without a schedule. Optimizers are told apart by their classes."""
    updates: list[Event] = []
    for event in tree.events:
        # An optimizer may wrap another.
        is_inner = updates and event.end <= updates[-1].end
        if event.signature.name.startswith("Optimizer.step#") and not is_inner:
            updates.append(event)
    if not updates:
        return []
    backward = [event.start for event in tree.events if event.phase == "backward"]
    passes_before = np.searchsorted(backward, [event.end for event in updates])
    _, roles = np.unique([event.signature.name for event in updates], return_inverse=True)
    closing = closing_updates(np.arange(len(updates)), roles, np.diff(passes_before, prepend=0) > 0)
    ends = [updates[place].end for place in closing]
    starts = [tree.events[0].start, *ends]
    return [Range(None, start, end) for start, end in zip(starts, ends, strict=False)]


def _samples(events: list[Event]) -> int | None:
    """The batches of a step's forward passes, added up as gradient accumulation does."""
    passes = groupby(
        (event for event in events if event.phase in ("forward", "backward")),
        key=lambda event: event.phase,
    )
    sizes = []
    for phase, in_pass in passes:
        if phase == "forward":
            ops = [event for event in in_pass if event.signature.shapes]
            # A pass without autograd beside one with it is a teacher's, or a validation.
            trained = [event for event in ops if event.link is not None]
            with suppress(IndexError, TypeError):
                sizes.append(_batch([event.signature for event in trained or ops]))
    return sum(size for size in sizes if type(size) is int and 0 < size < 1 << 40) or None


def _batch(ops: list[Signature]) -> int | None:
    """From the first layer's input. A sequence may come first, which a later layer shows."""
    leading: Sequence[int] = ()
    for op in ops:
        shapes, stated = op.shapes or (), None
        if _RECURRENT.match(op.name) and len(shapes[0]) == 3:
            stated = shapes[0][0 if op.values[8] else 1]
        elif op.name == "aten::scaled_dot_product_attention" and len(shapes[0]) == 4:
            stated = shapes[0][0]
        elif not leading and _CONVOLUTION.match(op.name):
            return int(shapes[0][0]) if len(shapes[0]) == len(shapes[1]) else 1
        elif not leading and op.name in _DENSE:
            shape = shapes[_DENSE[op.name]]
            leading = (shape if op.name == "aten::embedding" else shape[:-1]) or [1]
        if stated is not None and (not leading or stated in leading):
            return int(stated)
    return leading[0] if leading else None
