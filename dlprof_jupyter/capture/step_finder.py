"""Decides where steps begin and end."""

from array import array

import numpy as np
import pandas as pd

from dlprof_jupyter.analysis.breakdowns import NS_PER_MS
from dlprof_jupyter.analysis.events import ModuleNode
from dlprof_jupyter.profiles.tables import from_columns

_TRAIN, _INFERENCE, _MANUAL = range(3)
_KINDS = ["train", "inference", "manual"]
_KIND_BITS, _RECORDED, _COMPILED, _TRAINABLE = 3, 4, 8, 16


class StepFinder:
    """A training step ends with its last optimizer. Any other step ends when a model is called
    again or the next batch is fetched. Marks made by hand replace both rules.
    """

    def __init__(self) -> None:
        self.recorded = True
        """Whether all of the current step has been recorded."""
        self.compiled = False
        self.last_ns = 0
        self._starts, self._lengths, self._flags = array("q"), array("q"), array("B")
        self._manual = False
        self._optimizers: set[int] = set()
        self._closer: int | None = None
        self._closer_steps = 0
        self._start: int | None = None
        self._first_input: int | None = None
        self._reset(None)

    def __len__(self) -> int:
        return len(self._starts)

    def input_begins(
        self, now: int, model: ModuleNode | None, trainable: bool, may_end: bool = True
    ) -> bool:
        """A batch is fetched (no `model`) or a model is called. True if that ends a step."""
        accumulating = self._trainable and self._closer is not None
        repeats = bool(self._models) and (model is None or model in self._models)
        ended = repeats and may_end and not accumulating and not self._manual
        if ended:
            self._close_without_optimizer(now)
        if self._first_input is None:
            self._first_input = now
        if model is not None:
            # An activation that is called twice says nothing about steps.
            if model.has_parameters or not self._models:
                self._models.add(model)
            self._trainable |= trainable
        return ended

    def backward_begins(self) -> None:
        self._trainable = self._has_backward = True

    def optimizer_ended(self, now: int, optimizer: int) -> bool:
        """True if that ends a step."""
        if self._manual:
            return False
        if optimizer not in self._optimizers:
            if self._closer is None:
                # What looked like steps were micro-batches, or calls of a cell in a loop.
                while self._flags and self._flags[-1] & _TRAINABLE:
                    self._reopen()
            elif self._closer_steps == 1 and self._flags:
                # A second optimizer in the first iteration, as in a GAN.
                self._reopen()
            self._optimizers.add(optimizer)
            self._closer, self._closer_steps = optimizer, 0
        elif optimizer in self._stepped:
            self._closer = optimizer
        if optimizer != self._closer:
            self._stepped.add(optimizer)
            return False
        self._closer_steps += 1
        start = self._start if self._start is not None else self._first_input
        self._close(start or 0, now, _TRAIN)
        return True

    def mark(self, now: int, recorded_so_far: bool) -> None:
        if not self._manual:
            self._manual, self._start, self.recorded = True, 0, recorded_so_far
            del self._starts[:], self._lengths[:], self._flags[:]
        self._close(self._start or 0, now, _MANUAL)

    def finish(self, last_pass_ended: int, failed: bool) -> pd.DataFrame:
        unfinished = failed or (self._trainable and self._closer is not None)
        if self._models and not self._manual and not unfinished:
            self._close_without_optimizer(last_pass_ended)
        flags = np.asarray(self._flags)
        kinds = flags & _KIND_BITS
        warmup = (flags & _COMPILED).astype(bool)
        warmup[np.unique(kinds, return_index=True)[1]] = True
        return from_columns(
            "steps",
            {
                "step": np.arange(len(flags)),
                "start_ms": np.asarray(self._starts) / NS_PER_MS,
                "total_ms": np.asarray(self._lengths) / NS_PER_MS,
                "recorded": (flags & _RECORDED).astype(bool),
                "warmup": warmup,
                "kind": pd.Categorical.from_codes(kinds.astype(np.int8), pd.Index(_KINDS)),
            },
        )

    def _close_without_optimizer(self, now: int) -> None:
        kind = _TRAIN if self._has_backward else _INFERENCE
        self._close(self._first_input or 0, now, kind | _TRAINABLE if self._trainable else kind)

    def _close(self, start: int, end: int, flags: int) -> None:
        self.last_ns = end - start
        self._starts.append(start)
        self._lengths.append(self.last_ns)
        if self.recorded:
            flags |= _RECORDED
        if self.compiled:
            flags |= _COMPILED
        self._flags.append(flags)
        self.compiled = False
        self._reset(end)

    def _reopen(self) -> None:
        self._start, flags = self._starts.pop(), self._flags.pop()
        self._lengths.pop()
        self.recorded &= bool(flags & _RECORDED)
        self.compiled |= bool(flags & _COMPILED)

    def _reset(self, start: int | None) -> None:
        self._start = start
        self._first_input = None
        self._models: set[ModuleNode] = set()
        self._stepped: set[int] = set()
        self._trainable = self._has_backward = False
