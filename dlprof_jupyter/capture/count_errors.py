"""How far counts that are scaled up from samples may be off, and which of them are rare."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from math import inf, sqrt
from typing import Any

from dlprof_jupyter.analysis.tally import Sums, Tally

# A sample of fewer spans cannot tell what is rare.
_ENOUGH_SPANS = 4


@dataclass(slots=True)
class _Counts:
    """The calls of one row over the samples: their sums, and the extremes of calls per span."""

    calls: float = 0
    squares: float = 0
    by_spans: float = 0
    least: float = inf
    most: float = 0.0
    samples: int = 0


class Spread:
    """What the samples of one stratum have shown, and how much they were made to stand for."""

    def __init__(self) -> None:
        self.spans = self.samples = 0
        self._span_squares = self._owed = self._owed_to_last = self._last_spans = 0
        self._leverage = self._pooled_leverage = 0.0
        """How much scaling multiplies one span's variance; the part that rare calls are spared."""
        self._common_leverage: dict[Hashable, float] = defaultdict(float)
        self._counts: dict[Hashable, _Counts] = defaultdict(_Counts)
        self._calls: Counter[tuple[str, Any, Hashable, Hashable]] = Counter()
        self._rare, self._rare_spans, self._rare_owed = Tally(), 0, 0
        self._rare_groups: set[Hashable] = set()
        self._common_in_last: set[Hashable] = set()
        # A name can be rare in some samples only. The others stand for their own spans.
        self._common_spans: Counter[Hashable] = Counter()
        self._common_owed: Counter[Hashable] = Counter()

    def add(self, tally: Tally, spans: int) -> None:
        """Moves rare calls out of `tally`: one window says too little about them, so all do."""
        self.spans, self.samples = self.spans + spans, self.samples + 1
        self._span_squares += spans**2
        self._owed_to_last, self._last_spans = 0, spans
        entries = list(_entries(tally))
        totals: dict[Hashable, float] = defaultdict(float)
        for table, key, sums, row, group in entries:
            self._calls[table, key, row, group] += sums.recorded
            totals[row] += sums.calls
            totals[group] += sums.calls
        for name, calls in totals.items():
            counts = self._counts[name]
            counts.calls, counts.samples = counts.calls + calls, counts.samples + 1
            counts.squares += calls**2
            counts.by_spans += calls * spans
            counts.least = min(counts.least, calls / spans)
            counts.most = max(counts.most, calls / spans)
        if spans < _ENOUGH_SPANS:
            return
        self._rare_spans += spans
        self._common_in_last = set()
        for table, key, sums, _, group in entries:
            if table != "modules" and 0 < totals[group] < spans / 2:
                del getattr(tally, table)[key]
                self._rare_groups.add(group)
                getattr(self._rare, table)[key].absorb(sums)
            elif totals[group]:
                self._common_in_last.add(group)
        self._common_spans.update(dict.fromkeys(self._common_in_last, spans))

    def stands_for(self, spans: int) -> None:
        """The last sample was scaled over this many more spans."""
        before, self._owed_to_last = self._owed_to_last, self._owed_to_last + spans
        leverage = (self._owed_to_last**2 - before**2) / self._last_spans
        self._leverage += leverage
        self._owed += spans
        if self._last_spans >= _ENOUGH_SPANS:
            self._rare_owed += spans
            self._pooled_leverage += leverage
            for group in self._common_in_last:
                self._common_owed[group] += spans
                self._common_leverage[group] += leverage

    def close(self, total: Tally, usual: "Spread | None", unpaid: int = 0) -> None:
        """Adds rare calls and errors to `total`. For long spans, `usual` has the others."""
        self._owed += unpaid
        if not self._owed:
            return
        for table, key, sums, _, group in _entries(self._rare):
            owed = self._rare_owed - self._common_owed[group]
            weight = owed / (self._rare_spans - self._common_spans[group])
            getattr(total, table)[key].absorb(sums, weight, weight, again=True)
        for (table, key, row, group), calls in self._calls.items():
            if calls:
                sums, leverage = getattr(total, table)[key], self._leverage_of(group)
                sums.error += calls * self._error_per_call(row, leverage, usual)
                sums.name_error += calls * self._error_per_call(group, leverage, usual)

    def _leverage_of(self, group: Hashable) -> float:
        if group not in self._rare_groups:
            return self._leverage
        owed = self._rare_owed - self._common_owed[group]
        pooled = owed**2 / (self._rare_spans - self._common_spans[group])
        return (
            max(0, self._leverage - self._pooled_leverage) + self._common_leverage[group] + pooled
        )

    def is_like(self, other: "Spread") -> bool:
        return all(
            (rate := self.steady_rate(name)) is not None and rate == other.steady_rate(name)
            for name in self._counts
        )

    def steady_rate(self, name: Hashable) -> float | None:
        counts = self._counts.get(name)
        if counts is None or counts.samples < self.samples or counts.least != counts.most:
            return None
        return counts.most if counts.most.is_integer() else None

    def _error_per_call(self, name: Hashable, leverage: float, usual: "Spread | None") -> float:
        """Half of a 95% interval, for each recorded call."""
        counts, spans, owed = self._counts[name], self.spans, self._owed
        if (steady := self.steady_rate(name)) is not None:
            is_proven = usual.steady_rate(name) == steady if usual else spans > 1
            return 0 if is_proven else owed / spans**2
        rate = counts.calls / spans
        scatter = counts.squares - 2 * rate * counts.by_spans + rate**2 * self._span_squares
        # Few windows can agree by chance, so never less than for calls that come at random.
        variance = max(rate, scatter / spans)
        # The second term is for a handful of sightings, where the interval is far from normal.
        error = 2 * sqrt(variance * (leverage + owed)) + 2 * variance / rate * owed / spans
        return error / counts.calls


def add_as_guess(total: Tally, sample: Tally, weight: float) -> None:
    """What was scaled by time may be off by as much as was added."""
    for table, key, sums, _, _ in _entries(sample):
        entry = getattr(total, table)[key]
        entry.error += sums.calls * weight
        entry.name_error += sums.calls * weight


def _entries(tally: Tally) -> Iterator[tuple[str, Any, Sums, Hashable, Hashable]]:
    """Each with the row of a table that it ends up in, and the name that the row goes by."""
    key: Any
    for key, sums in tally.ops.items():
        what = key[0].signature
        yield "ops", key, sums, (what.name, what.shapes_text, key[0].phase, *what.dtypes), what.name
    for key, sums in tally.modules.items():
        yield "modules", key, sums, key, (key,)
    for key, sums in tally.calls.items():
        row = key.call, key.direction, key.phase, key.op and (key.op.name, key.op.shapes_text)
        yield "calls", key, sums, row, (key.call.library, key.call.kind, key.direction)
    for key, sums in tally.partitions.items():
        yield "partitions", key, sums, key, (key,)
    for key, sums in tally.kernels.items():
        yield "kernels", key, sums, key[:3], (key.name,)
