"""`torch.compile(model, backend="dlprof")`."""

import itertools
import os
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from dlprof_jupyter import capture
from dlprof_jupyter.base.errors import ArgumentError, DlprofWarning
from dlprof_jupyter.scheduler import policy
from dlprof_jupyter.scheduler.effects import operator_nodes
from dlprof_jupyter.scheduler.learner import Learner
from dlprof_jupyter.scheduler.lowering import lower
from dlprof_jupyter.scheduler.pools import Pools
from dlprof_jupyter.scheduler.report import GraphReport, schedules
from dlprof_jupyter.threads import openmp
from dlprof_jupyter.threads import settings as threads
from dlprof_jupyter.torch_compat.autograd import has_saved_tensor_hooks
from dlprof_jupyter.torch_compat.call_context import has_modes, has_profiler
from dlprof_jupyter.torch_compat.graphs import real_forward

_SHOWN_GRAPHS = 20


class _SharedState:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held by the one thread that may use the pools. Others run their graphs unscheduled."""
        self.is_in_a_pass = self.is_a_fork = False
        self.numbers = itertools.count(1)
        self.reports: dict[str, GraphReport] = {}


_process = _SharedState()
if hasattr(os, "register_at_fork"):
    # A child has none of the threads, and OpenMP would wait for them for ever.
    os.register_at_fork(after_in_child=lambda: setattr(_process, "is_a_fork", True))


def dlprof(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """Learns from the first steps how best to spread the graph over the cores, then does so."""
    if options:
        raise ArgumentError(f"The dlprof backend takes no {' or '.join(options)}.")
    return _Graph(module, inputs).call


@cache
def _pools() -> Pools | None:
    runtime = openmp.runtime()
    return Pools(runtime) if runtime else None


class _Graph:
    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._name = f"Graph {next(_process.numbers)} ({len(operator_nodes(module))} calls)"
        self._unscheduled = real_forward(module)
        self._declined: set[int | None] = set()
        """The requests for pools under which no plan won, if the graph has only one shape."""
        self._sizes = [place for place, one in enumerate(inputs) if isinstance(one, torch.SymInt)]
        self._learners: dict[int | None, dict[tuple[int, ...], Learner]] = defaultdict(dict)
        """By the pools requested, and then by the graph's dynamic sizes."""
        self._sightings: Counter[tuple[int, ...]] = Counter()
        self._latest: Learner | None = None
        self._has_warned = False
        lowered = lower(module, inputs, self._run_pass) if _pools() else None
        self._scheduled = lowered.call if lowered else None
        self._note = lowered.note if lowered else "This build of torch does not use OpenMP."
        if self._scheduled is None:
            _publish(GraphReport(self._name, torch.get_num_threads(), note=self._note))

    def call(self, *inputs: Any) -> Any:
        threads.scheduler_activity.note_call(learnt=False)
        if self._scheduled is None or threads.requested.pools in self._declined:
            return self._unscheduled(*inputs)
        if _must_stay_on_this_thread() or self._is_profiled():
            return self._unscheduled(*inputs)
        lock = _process.lock
        try:
            if not lock.acquire(False):
                return self._unscheduled(*inputs)
            return self._call_alone(self._scheduled, inputs)
        finally:
            # Not paired with the `acquire` by a flag, which an interrupt could come before.
            if lock._is_owned():  # type: ignore[attr-defined]
                lock.release()

    def _call_alone(self, scheduled: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        threads.scheduler_activity.has_run = True
        requested = threads.requested.pools
        sizes = tuple([inputs[place] for place in self._sizes])
        learner = self._learners[requested].get(sizes) or self._new_learner(requested, sizes)
        self._latest = learner
        if learner is not None and not learner.is_settled:
            threads.scheduler_activity.note_call(learnt=True)
            outputs = learner.step(self._unscheduled, scheduled, inputs)
            if learner.is_settled:
                self._report(learner, sizes, requested)
                if learner.variant is None and not sizes:
                    self._declined.add(requested)
            return outputs
        if learner is not None and learner.is_due():
            report = partial(self._report, learner, sizes, requested)
            return learner.rematch_step(self._unscheduled, scheduled, inputs, report)
        return (scheduled if learner and learner.variant else self._unscheduled)(*inputs)

    def _report(self, learner: Learner, sizes: tuple[int, ...], requested: int | None) -> None:
        name = self._name + (f", sizes {' '.join(map(str, sizes))}" if sizes else "")
        name += f", inter={requested}" if requested else ""
        _publish(learner.report(name, self._note))

    def _new_learner(self, requested: int | None, sizes: tuple[int, ...]) -> Learner | None:
        pools, learners = _pools(), self._learners[requested]
        if pools is None or len(learners) >= policy.MOST_SHAPES:
            return None
        if len(self._sightings) > 100 * policy.MOST_SHAPES:
            self._sightings.clear()
        self._sightings[sizes] += 1
        if sizes and self._sightings[sizes] < policy.SIGHTINGS:
            threads.scheduler_activity.note_call(learnt=True)
            return None
        learners[sizes] = Learner(pools, requested)
        return learners[sizes]

    def _run_pass(self, direction: str, module: fx.GraphModule, inputs: list[Any]) -> Any:
        """A backward pass comes here long after `call`, so it checks everything again."""
        learner, lock = self._latest, _process.lock
        if learner is None or _must_stay_on_this_thread() or self._is_profiled():
            return module.forward(*inputs)
        was_owned = lock._is_owned()  # type: ignore[attr-defined]
        try:
            if not was_owned and not lock.acquire(False):
                return module.forward(*inputs)
            try:
                _process.is_in_a_pass = True
                return learner.run_pass(direction, module, inputs)
            finally:
                _process.is_in_a_pass = False
        finally:
            if not was_owned and lock._is_owned():  # type: ignore[attr-defined]
                lock.release()

    def _is_profiled(self) -> bool:
        """Recording would distort what is learned, and may restart torch's profiler at any time."""
        if not capture.is_recording and not has_profiler():
            return False
        if not self._has_warned:
            self._has_warned = True
            message = (
                'While it is profiled, a model compiled with backend="dlprof" runs one operator '
                "at a time. The profile's times are those without the scheduler."
            )
            warnings.warn(message, DlprofWarning, stacklevel=2)
        return True


def _must_stay_on_this_thread() -> bool:
    return bool(
        _process.is_in_a_pass
        or _process.is_a_fork
        or has_modes()
        # Checkpointing repeats a forward pass, and needs both to save the same tensors.
        or has_saved_tensor_hooks()
        or torch.is_anomaly_enabled()
    )


def _publish(report: GraphReport) -> None:
    _process.reports.pop(report.name, None)
    _process.reports = dict([*_process.reports.items(), (report.name, report)][-_SHOWN_GRAPHS:])
    schedules.publish(list(_process.reports.values()))
