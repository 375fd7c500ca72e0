"""Runs the job itself with and without the remedies, side by side, and compares the two."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.jobs.estimate import FEWEST_PAIRS, Spans, estimate, steady_pairs
from dlprof_jupyter.jobs.job_copy import JobCopy, JobRun
from dlprof_jupyter.jobs.scouting import JobSeen
from dlprof_jupyter.optimization.outcomes import JobProof, SearchResult
from dlprof_jupyter.optimization.step_search import pool_like_the_caller
from dlprof_jupyter.trials.copying import Snapshot
from dlprof_jupyter.trials.gap import Gap
from dlprof_jupyter.trials.pool import Hosted
from dlprof_jupyter.trials.sketches import gap_between
from dlprof_jupyter.trials.slicing import in_slices

_SLICE_SECONDS, _BUSY_SHARE = 0.1, 0.9
_PRECISION, _MOST_RUNS = 1.04, 12
# A side that hangs is given up after this many times the job's time so far, and two minutes.
_PATIENCE = 10
_SHORT_JOB_SECONDS = 5
_SAME_INPUTS = 0.1
_SAME_ORDER_OF_SETS = {"PYTHONHASHSEED": "0"}


def prove(
    snapshot: Snapshot, seen: JobSeen, found: Mapping[int, SearchResult], deadline: Deadline
) -> JobProof:
    patience = 120 + deadline.left + _PATIENCE * sum(seen.spans)
    with pool_like_the_caller(Deadline(patience)) as pool:
        copies = (partial(JobCopy, snapshot, seen.places, one) for one in ({}, found))
        sides = [pool.host(copy, _SAME_ORDER_OF_SETS) for copy in copies]
        _on_both(sides, JobCopy.warm_up, seen.warm_from)
        if seen.has_ended and sum(seen.spans[seen.warm_from :]) < _SHORT_JOB_SECONDS:
            # A new process's first run grows its heap, which weighs on a short job.
            for side in sides:
                side.call(JobCopy.warm_up, seen.warm_from, _SHORT_JOB_SECONDS)
        runs: list[Spans] = []
        while True:
            began = deadline.used
            spans, first, second = _run_both(sides, seen, deadline, patience)
            runs = [*runs, spans] if spans.has_ended or not runs else runs
            speedup, extent = estimate(runs, seen)
            has_interval = max(len(runs), len(steady_pairs(spans, seen))) >= FEWEST_PAIRS
            needed = max(1, FEWEST_PAIRS - len(runs)) * (deadline.used - began)
            is_enough = speedup.high / speedup.ratio <= _PRECISION or needed > deadline.left
            if not spans.has_ended or len(runs) == _MOST_RUNS or (has_interval and is_enough):
                break
    gaps = list(_gaps(first, second))
    largest = max((one.absolute for one in gaps), default=0.0)
    usual = float(np.sqrt(np.mean([one.relative**2 for one in gaps]))) if gaps else 0.0
    return JobProof(speedup, extent, Gap(largest, usual), len(gaps) < len(first.calls) / 2)


def _on_both(sides: list[Hosted[JobCopy]], method: object, *arguments: object) -> None:
    for side in sides:
        side.start(method, *arguments)  # type: ignore[arg-type]
    for side in sides:
        side.result()


def _run_both(
    sides: list[Hosted[JobCopy]], seen: JobSeen, deadline: Deadline, patience: float
) -> tuple[Spans, JobRun, JobRun]:
    # A process that waits goes on waiting while it is stopped, which would hide half of that.
    is_sliced = sys.platform == "linux" and seen.computing_share >= _BUSY_SHARE
    fewest_calls = seen.warm_from + FEWEST_PAIRS
    _on_both(sides, JobCopy.prepare, deadline.left / (1 if is_sliced else 2), fewest_calls)
    if is_sliced:
        both = [(side.worker, side.bound(JobCopy.run)) for side in sides]
        runs, clocks = in_slices(both, (_SLICE_SECONDS, _SLICE_SECONDS), patience)
        marks = [clock(run.marks) for run, clock in zip(runs, clocks, strict=True)]
    else:
        runs = [side.call(JobCopy.run) for side in sides]
        marks = [np.array(run.marks) for run in runs]
    before, after = (np.diff(one).tolist() for one in marks)
    return Spans(before, after, all(run.has_ended for run in runs)), runs[0], runs[1]


def _gaps(original: JobRun, changed: JobRun) -> Iterator[Gap]:
    """For each call, until the two are fed other inputs, as when `generate` picks another token."""
    for one, other in zip(original.calls, changed.calls, strict=False):
        if (one.place, one.exact_inputs) != (other.place, other.exact_inputs):
            return
        if any(gap.relative > _SAME_INPUTS for gap in map(gap_between, one.inputs, other.inputs)):
            return
        if [len(values) for values in one.outputs] != [len(values) for values in other.outputs]:
            # Such as the boxes that passed a threshold.
            continue
        gaps = [Gap(), *map(gap_between, one.outputs, other.outputs)]
        yield Gap(*map(float, np.max(gaps, axis=0)))
