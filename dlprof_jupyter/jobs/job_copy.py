"""In a worker: one side of the last race, in which the job itself runs."""

import gc
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn
from torch.optim import Optimizer

from dlprof_jupyter.jobs.watching import JobWatch, Place
from dlprof_jupyter.optimization.catalogue import applied
from dlprof_jupyter.optimization.changes import Call
from dlprof_jupyter.optimization.equivalence import STEPS
from dlprof_jupyter.optimization.outcomes import SearchResult
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.torch_compat.trees import tensors_in
from dlprof_jupyter.trials.copying import Snapshot
from dlprof_jupyter.trials.sketches import values_of
from dlprof_jupyter.trials.timing import move_to_first_core

_INPUT_VALUES, _OUTPUT_VALUES, _MOST_TENSORS = 1 << 9, 1 << 12, 8
# Noting a call takes time, which both sides would be charged.
_FIRST_NOTED, _THEN_EVERY, _MOST_NOTED = 50, 25, 200


class NotedCall(NamedTuple):
    place: Place
    exact_inputs: list[object]
    """The shapes of all, and the values of those that are not floating point."""
    inputs: list[NDArray[np.float64]]
    outputs: list[NDArray[np.float64]]


class JobRun(NamedTuple):
    marks: list[float]
    has_ended: bool
    calls: list[NotedCall]


class _Noting(JobWatch):
    def __init__(self, seconds: float, fewest_calls: int) -> None:
        super().__init__(seconds, fewest_calls)
        self.calls: list[NotedCall] = []
        self._updates = 0

    def call(self, place: Place, module: nn.Module, proceed: Call, args: Any, kwargs: Any) -> Any:
        is_due = len(self.marks) <= _FIRST_NOTED or not len(self.marks) % _THEN_EVERY
        # Training amplifies rounding without limit, so later steps say nothing of a remedy.
        if not is_due or self._updates >= STEPS or len(self.calls) >= _MOST_NOTED:
            return proceed(*args, **kwargs)
        given = [(one, values_of(one, _INPUT_VALUES)) for one in _first_tensors((args, kwargs))]
        exact: list[object] = [
            (tuple(one.shape), None if one.is_floating_point() else values.tobytes())
            for one, values in given
        ]
        outputs = proceed(*args, **kwargs)
        made = [values_of(one, _OUTPUT_VALUES) for one in _first_tensors(outputs)]
        self.calls.append(NotedCall(place, exact, [values for _, values in given], made))
        return outputs

    def updated(self, optimizer: Optimizer) -> None:
        self._updates += 1


class JobCopy(ExitStack):
    """`found` is by the position of each model, and empty for the original."""

    def __init__(
        self, snapshot: Snapshot, places: Sequence[Place], found: Mapping[int, SearchResult]
    ) -> None:
        super().__init__()
        self._snapshot, self._places, self._found = snapshot, places, found

    def warm_up(self, calls: int, seconds: float = 0) -> None:
        """The user's kernel has made the job's imports, and the remedies are new to it."""
        self._restore()
        _Noting(seconds, calls).run(self._job, self._modules)

    def prepare(self, seconds: float, fewest_calls: int) -> None:
        self._watch = _Noting(seconds, fewest_calls)
        parts = self._restore()
        for position, found in self._found.items():
            subject = Subject(self._job, parts[position], None)
            self.enter_context(applied(subject, found.plan, found.artifacts))

    def run(self) -> JobRun:
        move_to_first_core()
        self._watch.run(self._job, self._modules)
        return JobRun(self._watch.marks, self._watch.has_ended, self._watch.calls)

    def _restore(self) -> Any:
        self.close()
        vars(self).pop("_job", None), vars(self).pop("_modules", None)
        gc.collect()
        self._job, *_, parts = self._snapshot.restore()
        self._modules = {parts[one.model].get_submodule(one.path): one for one in self._places}
        return parts


def _first_tensors(values: Any) -> list[Any]:
    return [one for one in tensors_in(values) if not one.is_nested][:_MOST_TENSORS]
