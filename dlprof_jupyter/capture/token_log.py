"""Notes the tokens of each call of a model, and adds them up when the run has ended."""

import weakref
from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace
from torch import nn

from dlprof_jupyter.analysis.breakdowns import NS_PER_MS
from dlprof_jupyter.analysis.generation import generation_of
from dlprof_jupyter.capture.expressions import Expressions
from dlprof_jupyter.capture.frameworks import calling_framework
from dlprof_jupyter.capture.token_batches import Stage, TokenBatch
from dlprof_jupyter.capture.weight_speeds import weight_speeds
from dlprof_jupyter.profiles.facts import Feed, Generation
from dlprof_jupyter.profiles.tables import from_columns

_COLUMNS = ["ns", "stage", "with_grad", "recorded", "tokens", "padding", "recomputed", "rows"]
_MOST_LENGTHS, _MOST_FEEDS = 1 << 20, 32
# Shorter decoding is not worth the probe's few tenths of a second.
_LEAST_PROBED_MS = 500


@dataclass
class _Batches:
    """Those that one model gets, with or without autograd."""

    framework: str | None = None
    caller_type: str | None = None
    lengths: "array[int]" = field(default_factory=lambda: array("q"))
    sizes: Counter[int] = field(default_factory=Counter)
    computed: int = 0
    trimmed: int = 0

    def add(self, batch: TokenBatch) -> None:
        if len(self.lengths) < _MOST_LENGTHS:
            lengths = batch.lengths.tolist()
            self.lengths.extend(lengths)
            self.sizes[len(lengths)] += 1
            self.computed += len(lengths) * batch.width
            self.trimmed += len(lengths) * max(lengths, default=0)

    def when_sorted(self, size: int) -> int:
        descending = np.sort(self.lengths)[::-1]
        return int(np.repeat(descending[::size], size)[: len(descending)].sum())


class TokenLog:
    def __init__(self) -> None:
        self.last_stage = Stage.NONE
        self._rows = array("q")
        self._feeds: dict[tuple[str, bool], _Batches] = {}
        self._callers = Expressions()
        self._decoders: dict[str, weakref.ref[nn.Module]] = {}
        self._decodings: Counter[str] = Counter()

    def add(
        self,
        now: int,
        path: str,
        model: nn.Module,
        batch: TokenBatch,
        with_grad: bool,
        recorded: bool,
    ) -> None:
        tokens, rows = int(batch.lengths.sum()), len(batch.lengths)
        padding = rows * batch.width - tokens
        self._rows.extend(
            (now, batch.stage, with_grad, recorded, tokens, padding, batch.recomputed, rows)
        )
        self.last_stage = batch.stage
        if batch.stage is Stage.DECODE:
            self._decodings[path] += 1
            self._decoders[path] = weakref.ref(model)
        elif batch.stage is Stage.NONE and (feed := self._feed(path, with_grad)):
            feed.add(batch)

    def with_tokens(self, steps: pd.DataFrame) -> pd.DataFrame:
        """The table of steps, with its tokens, and with prefill and decoding told apart."""
        calls = self._calls()
        if calls.empty or steps.empty:
            return steps
        calls = calls.assign(step=_steps_of(calls, steps))
        # A teacher's pass goes over the tokens that the student's has counted.
        learns = calls.groupby("step")["with_grad"].transform("max")
        groups = calls[calls["with_grad"] == learns].groupby("step")
        sums = groups[["tokens", "padding"]].sum().query("tokens + padding > 0")
        stages = groups["stage"].max().reindex(steps.index, fill_value=Stage.NONE)
        kinds = steps["kind"].astype(object)
        for stage in (Stage.PREFILL, Stage.DECODE):
            kinds = kinds.mask(
                (stages == stage) & (steps["kind"] == "inference"), stage.name.lower()
            )
        first_of_kind = ~kinds.duplicated() & (kinds != "prefill")
        was_first = ~steps["kind"].duplicated()
        columns: dict[str, Any] = {name: steps[name] for name in steps.columns}
        columns |= {name: sums[name].reindex(steps.index) for name in sums.columns}
        columns |= {"kind": kinds, "warmup": (steps["warmup"] & ~was_first) | first_of_kind}
        return from_columns("steps", columns)

    def feeds(self) -> list[Feed]:
        found = self._callers.found()
        return [
            Feed(
                path=path,
                with_grad=with_grad,
                batches=one.sizes.total(),
                batch_size=(size := max(one.sizes.most_common(1)[0][0], 1)),
                tokens=sum(one.lengths),
                computed=one.computed,
                when_trimmed=one.trimmed,
                when_sorted=min(one.trimmed, one.when_sorted(size)),
                framework=one.framework,
                caller_type=one.caller_type,
                caller=found.get((path, with_grad), (None,))[0],
            )
            for (path, with_grad), one in self._feeds.items()
            if self._decodings[path] < one.sizes.total()
        ]

    def generation(self, slowdown: float | None) -> Generation | None:
        if not self._decodings:
            return None
        path = self._decodings.most_common(1)[0][0]
        calls = self._calls()
        is_prefill, is_decode = (calls["stage"] == one for one in (Stage.PREFILL, Stage.DECODE))
        found = generation_of(path, calls, is_prefill, is_decode, slowdown or 1)
        model = self._decoders[path]()
        if model is None or found.decode_ms < _LEAST_PROBED_MS:
            return found
        return replace(found, **weight_speeds(model, found.rows))

    def _calls(self) -> pd.DataFrame:
        rows = np.array(self._rows).reshape(-1, len(_COLUMNS))
        calls = pd.DataFrame(rows, columns=_COLUMNS)
        # In the user's own loop, a prompt shows itself only by the decoding that follows.
        opens = (calls["stage"] == Stage.NONE) & (calls["stage"].shift(-1) == Stage.DECODE)
        stages = calls["stage"].mask(opens, Stage.PREFILL)
        return calls.assign(stage=stages, start_ms=calls["ns"] / NS_PER_MS)

    def _feed(self, path: str, with_grad: bool) -> _Batches | None:
        key = path, with_grad
        if key not in self._feeds and len(self._feeds) < _MOST_FEEDS:
            self._feeds[key] = feed = _Batches()
            if caller := calling_framework():
                feed.framework, feed.caller_type = caller[0], type(caller[1]).__name__
                self._callers.watch(key, caller[1])
        return self._feeds.get(key)


def _steps_of(calls: pd.DataFrame, steps: pd.DataFrame) -> np.ndarray:
    """-1 for none. A training step may have a validation in its midst, so those come second."""
    times, found = calls["start_ms"].to_numpy(), np.full(len(calls), -1)
    trains = steps["kind"] == "train"
    for some, is_whole in ((steps[trains], False), (steps[~trains], True)):
        if len(some):
            starts, lengths = some["start_ms"].to_numpy(), some["total_ms"].to_numpy()
            place = np.searchsorted(starts, times, "right") - 1
            fits = times < (starts + lengths)[place] if is_whole else calls["with_grad"] > 0
            found = np.where((place >= 0) & fits, some.index[place], found)
    return found
