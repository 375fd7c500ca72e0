"""In a worker: runs the first steps of a job, to learn its models, optimizers and batches."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from dlprof_jupyter.jobs.batch_sizes import time_batch_sizes
from dlprof_jupyter.jobs.batches import Batches, Kind, Spread, representative
from dlprof_jupyter.jobs.kept_calls import KeptCall, StandInStep
from dlprof_jupyter.jobs.progress import share_done
from dlprof_jupyter.jobs.watching import JobWatch, Place
from dlprof_jupyter.optimization.changes import Call
from dlprof_jupyter.optimization.one_step import is_decoding
from dlprof_jupyter.optimization.outcomes import BatchSizes
from dlprof_jupyter.optimization.remedy import NotApplicable, Remedy
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.trials.copying import Snapshot, snapshot_of

_FEWEST_CALLS = 2
_MOST_KEPT_BYTES = 1 << 30


class ModelSeen(NamedTuple):
    position: int
    seconds: float
    """An estimate of the time in its calls and their backward passes."""
    rounds: int
    first_kind: Kind
    optimizers: list[int | None]
    """Their positions; None for one that the job made."""


class JobSeen(NamedTuple):
    models: list[ModelSeen]
    """The busiest first."""
    places: list[Place]
    """Where the models were called from outside."""
    spans: list[float]
    """The seconds up to the end of each call, and then to the job's end if it was seen."""
    warm_from: int
    """The span from which every first time is over."""
    has_ended: bool
    share_done: float | None
    computing_share: float


@dataclass
class _Model:
    kinds: dict[Kind, Batches] = field(default_factory=dict)
    optimizers: list[Optimizer] = field(default_factory=list)
    current: Batches | None = None
    paths: set[str] = field(default_factory=set)
    """Called for the current batch. A second call of one, or any of the first, begins the next."""
    is_keeping: bool = False
    first_path: str | None = None
    spreads: dict[tuple[str, bool], Spread] = field(default_factory=dict)


class _Scouting(JobWatch):
    def __init__(self, seconds: float, parts: Sequence[Any]) -> None:
        super().__init__(seconds, _FEWEST_CALLS)
        self._parts, self._kept_bytes = parts, 0
        self._optimizers: set[Optimizer] = set()
        self.models: dict[int, _Model] = {}
        self.places: dict[Place, None] = {}
        self.warm_from: int | None = None
        self.share_done: float | None = None

    def call(self, place: Place, module: nn.Module, proceed: Call, args: Any, kwargs: Any) -> Any:
        model = self.models.setdefault(place.model, _Model())
        if place in self.places and self.warm_from is None:
            self.warm_from = len(self.marks)
        self.places[place] = None
        model.first_path = place.path if model.first_path is None else model.first_path
        if not (module.training or torch.is_grad_enabled()):
            spread = model.spreads.setdefault((place.path, is_decoding((args, kwargs))), Spread())
            spread.note(module, args, kwargs)
        if model.current is None or place.path in {*model.paths, model.first_path}:
            kind = Kind.of(place.path, module, (args, kwargs))
            model.current, model.paths = model.kinds.setdefault(kind, Batches()), set()
            model.current.forward_seconds.append(0.0)
            has_room = self._kept_bytes < _MOST_KEPT_BYTES or len(model.kinds) == 1
            model.is_keeping = has_room and not model.current.example
        model.paths.add(place.path)
        kept = KeptCall(module, args, kwargs) if model.is_keeping else None
        started = time.perf_counter()
        outputs = kept.make_first(proceed, args, kwargs) if kept else proceed(*args, **kwargs)
        model.current.forward_seconds[-1] += time.perf_counter() - started
        if kept:
            model.current.example.append(kept)
            self._kept_bytes += kept.arguments.bytes
        return outputs

    def updated(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            held = {id(one) for group in optimizer.param_groups for one in group["params"]}
            for position, model in self.models.items():
                if any(id(one) in held for one in self._parts[position].parameters()):
                    model.optimizers.append(optimizer)

    def stopping(self) -> None:
        self.share_done = share_done()


class Scout(ExitStack):
    """`models` are positions among the modules and optimizers that were copied with the job."""

    def __init__(self, snapshot: Snapshot, models: Sequence[int]) -> None:
        super().__init__()
        self._job, *_, self._parts = snapshot.restore()
        self._modules = {
            module: Place(position, path)
            for position in reversed(models)
            for path, module in self._parts[position].named_modules()
        }

    def look(self, seconds: float) -> JobSeen:
        self._watch = watch = _Scouting(seconds, self._parts)
        computed = time.process_time()
        watch.run(self._job, self._modules)
        computing = (time.process_time() - computed) / (time.monotonic() - watch.marks[0])
        models = sorted(map(self._seen, watch.models), key=lambda one: -one.seconds)
        spans = [end - start for start, end in pairwise(watch.marks)]
        warm_from = watch.warm_from or len(spans)
        return JobSeen(
            models, [*watch.places], spans, warm_from, watch.has_ended, watch.share_done, computing
        )

    def runs_again(self) -> bool:
        """A finished trainer or a spent generator does nothing the second time."""
        watch = _Scouting(0, self._parts)
        try:
            watch.run(self._job, self._modules)
        except Exception:
            return False
        return watch.places == self._watch.places

    def settings_for(self, remedy: Remedy, position: int) -> Any:
        """For a remedy that acts outside the model; or a NotApplicable."""
        try:
            return remedy.plan(Subject(self._job, self._parts[position], None), Survey())
        except NotApplicable as reason:
            return reason

    def stand_in(self, position: int, most_seconds: float) -> tuple[Snapshot, float]:
        """A step for that model, and how many of them its part of the job so far would fill."""
        model, seen = self._parts[position], self._watch.models[position]
        chosen = representative(seen.kinds, most_seconds)
        spread = [call for one in seen.spreads.values() for call in one.calls]
        trains = any(kind.trains for kind in seen.kinds)
        step = StandInStep(
            model, [one.example for one in chosen], seen.optimizers, [] if trains else spread
        )
        optimizer = next(iter(seen.optimizers), None)
        steps = self._seen(position).seconds / max(sum(one.each_seconds for one in chosen), 1e-9)
        return self.enter_context(snapshot_of(step, model, optimizer)), steps

    def batch_sizes(self, position: int, seconds: float) -> BatchSizes | None:
        """For the kind of batch that takes most of that model's time."""
        kinds = self._watch.models[position].kinds
        usual = max(
            (one for one in kinds.values() if one.example),
            key=lambda one: one.seconds,
            default=None,
        )
        trains = any(kind.trains for kind in kinds)
        return None if trains or not usual else time_batch_sizes(usual.example, seconds)

    def _seen(self, position: int) -> ModelSeen:
        model = self._watch.models[position]
        positions = {id(part): place for place, part in enumerate(self._parts)}
        return ModelSeen(
            position,
            sum(batches.seconds for batches in model.kinds.values()),
            sum(len(batches.forward_seconds) for batches in model.kinds.values()),
            next(iter(model.kinds)),
            [positions.get(id(optimizer)) for optimizer in model.optimizers],
        )
