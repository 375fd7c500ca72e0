"""In the worker: copies of the step with remedies applied, each under a number."""

import gc
import time
from typing import Any, NamedTuple

import torch

from dlprof_jupyter.machine.allocator import keep_memory
from dlprof_jupyter.optimization.catalogue import REMEDIES, Plan, applied
from dlprof_jupyter.optimization.equivalence import Record, nudge, record_step
from dlprof_jupyter.optimization.subject import Changes, NotApplicable, Subject
from dlprof_jupyter.optimization.survey import survey
from dlprof_jupyter.scheduler.backend import is_learning
from dlprof_jupyter.trials.copying import Snapshot
from dlprof_jupyter.trials.serving import kept
from dlprof_jupyter.trials.timing import block_ms, warm_up

_MOST_LEARNING_STEPS = 400
_SEEN_BY_PLANS = {"channels_last", "fold_norm"}
_DROPOUTS = torch.nn.modules.dropout._DropoutNd


class Copy(NamedTuple):
    subject: Subject
    changes: Changes


def load(snapshot: Snapshot) -> None:
    """Imports what the step needs."""
    snapshot.restore()


def build(number: int, snapshot: Snapshot, plan: Plan) -> tuple[Record, float]:
    """What its first step computes, and the seconds until it is ready to be timed."""
    subject = Subject(*snapshot.restore())
    kept[str(number)] = Copy(subject, applied(subject, plan))
    started = time.perf_counter()
    return record_step(subject), time.perf_counter() - started


def settle(number: int) -> float:
    """The seconds that it took."""
    step, started = _step(number), time.perf_counter()
    # The first step has been run already.
    warm_up(step, fewest=1)
    for _ in range(_MOST_LEARNING_STEPS):
        if not is_learning():
            break
        step()
    return time.perf_counter() - started


def timed_block(number: int) -> float:
    return block_ms(_step(number))


def run_step(number: int) -> None:
    _step(number)()


def pace_of(number: int) -> tuple[float, float]:
    """The seconds of a step, and the share of them in which its thread computes."""
    wall, computing = time.perf_counter(), time.thread_time()
    ms = timed_block(number)
    return ms / 1e3, (time.thread_time() - computing) / (time.perf_counter() - wall)


def discard(number: int) -> None:
    if copy := kept.pop(str(number), None):
        # A remedy may have reached into an imported module, which all copies share.
        copy.changes.close()
    del copy
    gc.collect()


def first_step(snapshot: Snapshot, plan: Plan, nudge_by: float, without_dropout: bool) -> Record:
    subject = Subject(*snapshot.restore())
    if nudge_by:
        nudge(subject, nudge_by)
    for module in subject.model.modules() if without_dropout else ():
        if isinstance(module, _DROPOUTS):
            module.p = 0
    with applied(subject, plan):
        return record_step(subject)


def settings_for(name: str, snapshot: Snapshot, plan: Plan) -> Any:
    """For one more remedy on top of `plan`; or a NotApplicable."""
    # Cutting the backward pass opens layers to the remedies that are for inference.
    cut = {key: plan[key] for key in plan.keys() & {"cut_backward"}}
    if (key := f"survey {cut}") not in kept:
        watched = Subject(*snapshot.restore())
        with applied(watched, cut):
            kept[key] = survey(watched)
        kept["unused"] = watched
    subject = kept["unused"]
    if "allocator" in plan:
        # Layers are timed here, and page faults count against those with large temporaries.
        keep_memory()
    try:
        with applied(subject, {key: plan[key] for key in plan.keys() & _SEEN_BY_PLANS}):
            return REMEDIES[name].plan(subject, kept[key])
    except NotApplicable as reason:
        return reason


def _step(number: int) -> Any:
    return kept[str(number)].subject.step
