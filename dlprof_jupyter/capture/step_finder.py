"""Cuts the running code into segments, and guesses meanwhile where its steps end."""

import weakref
from array import array
from collections import Counter
from collections.abc import Hashable
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch.utils.weak import WeakIdKeyDictionary

from dlprof_jupyter.analysis.breakdowns import NS_PER_MS
from dlprof_jupyter.analysis.events import ModuleNode
from dlprof_jupyter.capture.step_grouping import (
    BACKWARD,
    COMPILED,
    EVALUATES,
    FETCHED,
    GOES_ON,
    RECORDED,
    SAME_INPUT,
    TRAINABLE,
    Segments,
    Steps,
    steps_of,
)
from dlprof_jupyter.profiles.tables import from_columns

_KINDS = ["train", "inference", "manual"]


class _Optimized(NamedTuple):
    """What an optimizer updates."""

    parameters: Hashable
    shapes: Hashable


class StepFinder:
    """The guesses only steer the sampler. The table of steps is made at the end, in hindsight."""

    def __init__(self) -> None:
        self.recorded = True
        """Whether all of the current step has been recorded."""
        self.last_ns = 0
        self.samples = 0
        """Those of the current segment; 0 while unknown."""
        self._rows, self._marks = array("q"), array("q")
        self.guesses = 0
        """How many steps seem to have ended."""
        self._last_guess = self._marked_flags = 0
        self._optimizers: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._optimized: list[_Optimized] = []
        self._parameter_numbers, self._numbers = WeakIdKeyDictionary(), count()
        self._closer = self._newest = 0
        self._stepped: set[int] = set()
        self._passes = self._last_passes = self._usual_passes = 0
        self._in_training: set[ModuleNode] = set()
        self._last_input: weakref.ref[Any] | None = None
        self._models: set[ModuleNode] = set()
        self._model: ModuleNode | None = None
        self._begin, self._flags, self._with_grad = -1, 0, False

    def note_compilation(self) -> None:
        self._flags |= COMPILED
        self._marked_flags = COMPILED

    def fetch_begins(self, now: int, may_end: bool) -> bool:
        """True if that seems to end a step, here and below."""
        has_work = self._model is not None or self._flags & BACKWARD
        ended = bool(may_end and has_work) and self._cut_between_passes(now)
        if self._begin < 0:
            self._begin = now
        self._flags |= FETCHED
        return ended

    def model_begins(
        self,
        now: int,
        model: ModuleNode,
        training: bool,
        with_grad: bool,
        opens_a_prompt: bool,
        may_end: bool,
    ) -> bool:
        ended, has_parameters = False, model.has_parameters
        if may_end and self._model is not None:
            is_again = opens_a_prompt or model in self._models
            if is_again or (has_parameters and self._flags & BACKWARD):
                ended = self._cut_between_passes(now)
            elif has_parameters and self._model.has_parameters and not self._with_grad:
                # A teacher's pass must not be joined to the validation before it.
                models = set(self._models)
                self._cut(now, 0)
                self._models, self._flags = models, GOES_ON
        if self._begin < 0:
            self._begin = now
        # An activation that is called twice says nothing about steps.
        if has_parameters or self._model is None:
            self._models.add(model)
            self._with_grad |= with_grad
            if self._model is None or (has_parameters and not self._model.has_parameters):
                self._model, self.samples = model, -1
            if training:
                self._in_training.add(model)
                if with_grad and has_parameters:
                    self._flags |= TRAINABLE
            elif model in self._in_training:
                self._flags |= EVALUATES
        return ended

    def takes_in(self, batch: Any, samples: int) -> None:
        """To be called while `samples` is -1: the model that began is the segment's first."""
        self.samples = samples
        if batch is not None and self._last_input is not None and self._last_input() is batch:
            self._flags |= SAME_INPUT
        self._last_input = None if batch is None else weakref.ref(batch)

    def backward_begins(self) -> None:
        self._flags |= BACKWARD

    def number_of(self, optimizer: Any) -> int:
        known = self._optimizers.get(id(optimizer))
        if known is None or known[0]() is not optimizer:
            self._optimized.append(self._describe(optimizer))
            known = self._optimizers[id(optimizer)] = weakref.ref(optimizer), len(self._optimized)
        return known[1]

    def optimizer_ended(self, now: int, optimizer: int) -> bool:
        self._cut(now, optimizer)
        if self._marks:
            return False
        if optimizer != self._closer:
            if not self._closer:
                # What looked like steps may have been micro-batches.
                self.guesses, self._last_passes = 0, self._passes
            # An iteration's last optimizer is the newest, or one that has come round again.
            if optimizer <= self._newest and optimizer not in self._stepped:
                self._stepped.add(optimizer)
                return False
            self._closer, self._newest = optimizer, max(self._newest, optimizer)
        self._stepped.clear()
        if self._passes or self._last_passes:
            self._usual_passes = min(self._passes, self._last_passes)
            self._last_passes, self._passes = self._passes, 0
        return self._guess(now)

    def mark(self, now: int, recorded_so_far: bool) -> None:
        if not self._marks:
            self.guesses = self._last_guess = 0
            self.recorded = recorded_so_far
        self._marks.extend((now, self._marked_flags | (RECORDED if self.recorded else 0)))
        self._marked_flags = 0
        self._guess(now)

    def finish(self, last_pass_ended: int, failed: bool) -> pd.DataFrame:
        if self._model is not None and not failed:
            self._cut(last_pass_ended, 0)
        segments = Segments(*np.asarray(self._rows).reshape(-1, len(Segments._fields)).T)
        steps = steps_of(segments._replace(optimizer=self._roles(segments.optimizer)))
        kinds = np.where(steps.trains, 0, 1)
        if self._marks:
            steps = self._marked(steps)
            kinds = np.full(len(steps.start), 2)
        warmup = steps.compiled.copy()
        warmup[np.unique(kinds, return_index=True)[1]] = True
        return from_columns(
            "steps",
            {
                "step": np.arange(len(kinds)),
                "start_ms": steps.start / NS_PER_MS,
                "total_ms": steps.length / NS_PER_MS,
                "recorded": steps.recorded,
                "warmup": warmup,
                "kind": pd.Categorical.from_codes(kinds.astype(np.int8), pd.Index(_KINDS)),
                "samples": pd.arrays.IntegerArray(steps.samples, steps.samples <= 0),
            },
        )

    def _cut_between_passes(self, now: int) -> bool:
        trains = self._flags & (TRAINABLE | BACKWARD)
        self._cut(now, 0)
        if not trains:
            self._passes += 1
        if self._marks or (self._closer and (trains or self._passes <= self._usual_passes)):
            return False
        return self._guess(now)

    def _cut(self, now: int, optimizer: int) -> None:
        flags = self._flags | RECORDED if self.recorded else self._flags
        model, begin = id(self._model) if self._model else 0, self._begin
        if begin < 0:
            begin = self._rows[1 - len(Segments._fields)] if self._rows else 0
        self._rows.extend((begin, now, flags, model, self.samples, optimizer))
        self._models.clear()
        self._model, self._begin, self._with_grad = None, -1, False
        self._flags = self.samples = 0

    def _guess(self, now: int) -> bool:
        self.guesses += 1
        self.last_ns, self._last_guess = now - self._last_guess, now
        return True

    def _describe(self, optimizer: Any) -> _Optimized:
        try:
            tensors = [one for group in optimizer.param_groups for one in group["params"]]
            # Unlike id(), these numbers are not used again.
            first = self._parameter_numbers.setdefault(tensors[0], next(self._numbers))
            return _Optimized((first, len(tensors)), hash(tuple(one.shape for one in tensors)))
        except Exception:
            return _Optimized(next(self._numbers), None)

    def _roles(self, optimizers: np.ndarray) -> np.ndarray:
        """A new optimizer takes over from one that is done, on the same or on like parameters."""
        roles = np.arange(len(self._optimized) + 1)
        numbers, firsts = np.unique(optimizers, return_index=True)
        lasts = len(optimizers) - 1 - np.unique(optimizers[::-1], return_index=True)[1]
        uses = Counter(one.parameters for one in self._optimized)
        holders: dict[Hashable, tuple[int, int]] = {}
        for number, first, last in zip(numbers.tolist(), firsts, lasts, strict=True):
            if number:
                parameters, shapes = self._optimized[number - 1]
                key = parameters if uses[parameters] > 1 else shapes
                role, until = holders.get(key, (number, -1))
                if until < first:
                    roles[number], holders[key] = role, (role, last)
        return np.asarray(roles[optimizers])

    def _marked(self, found: Steps) -> Steps:
        ends, flags = np.asarray(self._marks).reshape(-1, 2).T
        starts = np.append(0, ends[:-1])
        main = found.trains if found.trains.any() else ~found.trains
        inside, sizes = np.searchsorted(ends, found.first_input[main], "right"), found.samples[main]

        def totals(values: np.ndarray) -> np.ndarray:
            return np.bincount(inside, values, len(ends))[: len(ends)].astype(np.int64)

        # A mark in the middle of a step that was found leaves open whose samples those are.
        is_known = (totals(sizes <= 0) == 0) & totals(np.ones(len(sizes))).all()
        samples = np.where(is_known, totals(sizes), 0)
        recorded, compiled = flags & RECORDED != 0, flags & COMPILED != 0
        return Steps(starts, ends - starts, recorded, recorded, compiled, samples, starts)
