"""Accounts for all of the run's time, recorded or not.

The run is cut into spans: a batch fetch, a forward pass, a backward pass, an optimizer step, or
the gap between two of them. Every span is timed. Spans that play the same part in their step form
a stratum, and the recorded spans of a stratum stand for its unrecorded ones. A span that takes far
longer than is usual for its part did something else, so it joins a stratum of like long spans.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf

from dlprof_jupyter.analysis.tally import Tally
from dlprof_jupyter.capture.count_errors import Spread, add_as_guess

# How much slower than its sample a span may be before the rest counts as unexplained. A pass
# through the model is all operators; a gap or a fetch may hold a checkpoint or a wait.
_STRETCH = {"data": 1.25, "other": 1.25}
_STRETCH_OF_A_PASS = 4.0
# A piece shorter than this is the tail of its span, not a stretch that stands for the rest.
_SHORTEST_PIECE_NS = 5_000_000
# A span is long from this multiple of the usual length plus this time. Long ones are alike within
# the ratio.
_LONG_RATIO, _LONG_NS, _ALIKE = 3, 2_000_000, 2.0


@dataclass(eq=False, slots=True)
class Sample:
    """What was recorded in some spans of one stratum."""

    tally: Tally = field(default_factory=Tally)
    spans: int = 0
    ns: int = 0
    overhead_ns: float = 0


@dataclass(eq=False, slots=True)
class Stratum:
    phase: str
    by_time: bool = False
    """Holds the pieces of spans in which recording started or stopped; they have no count."""
    was_cut: bool = False
    """Its spans hold more events than fit, so it may never have one that is recorded whole."""
    seen: bool = False
    sample: Sample | None = None
    owed_spans: int = 0
    owed_ns: int = 0
    stall_ns: int = 0
    """How long the owed time is known to have been spent in one single call."""
    total_ns: int = 0
    spread: Spread = field(default_factory=Spread)
    usual_ns: float = inf
    long_from_ns: float = inf
    long_ones: list["Stratum"] = field(default_factory=list)
    usual: "Stratum | None" = None
    """For a stratum of long spans, that of the ordinary ones."""
    steps: list[int] = field(default_factory=list)
    """The last ones in which a long span came."""
    hunts: int = 0

    @property
    def may_be_noise(self) -> bool:
        """Waiting for a core makes long spans too: at random, and with only the usual calls."""
        if self.usual is None:
            return False
        is_like_usual = self.spread.is_like(self.usual.spread)
        return is_like_usual or (self.spread.spans < 2 and not self.is_periodic)

    @property
    def is_periodic(self) -> bool:
        return len({later - earlier for earlier, later in pairwise(self.steps)}) < 2

    def note_length(self, ns: float) -> None:
        """The usual length falls fast and rises slowly."""
        self.usual_ns = min((self.usual_ns + ns) / 2, 1.1 * self.usual_ns, 2 * ns)
        self.long_from_ns = _LONG_RATIO * self.usual_ns + _LONG_NS


@dataclass(eq=False, slots=True)
class RecordedSpan:
    """A span that is being recorded."""

    stratum: Stratum
    graph_phase: str
    """In a gap, the phase of operators that extend the autograd graph."""
    sample: Sample | None = None
    ns: int | None = None
    first: bool = False


class Ledger:
    def __init__(self) -> None:
        self.tally = Tally()
        self.span: RecordedSpan | None = None
        self.recording = False
        self.recorded_ns = self.unrecorded_ns = 0
        self.overhead_ns = self.covered_ns = 0.0
        self.unsampled_ns = 0
        """Time in recurring strata that have no sample yet."""
        self.scaled_by_time = self.missed_a_pass = False
        self.step = 0
        self.missed: list[Stratum] = []
        """Strata of long spans that have just had an unrecorded one."""
        self._strata: dict[Hashable, Stratum] = {}
        self.current: Stratum | None = None
        self.since = 0
        self.graph_phase = "forward"
        self._ended: list[RecordedSpan] = []

    @property
    def phase(self) -> str | None:
        return self.current.phase if self.current else None

    def stratum(self, key: Hashable, phase: str) -> Stratum:
        if (stratum := self._strata.get(key)) is None:
            stratum = self._strata[key] = Stratum(phase)
        return stratum

    def begin(self, stratum: Stratum, now: int) -> None:
        self.current, self.since = stratum, now
        if self.recording:
            self.span = RecordedSpan(stratum, self.graph_phase)

    def end(self, now: int) -> None:
        stratum, self.current = self.current, None
        if stratum is None:
            return
        ns = now - self.since
        stratum.total_ns += ns
        if ns > stratum.long_from_ns:
            stratum = self._long_like(stratum, ns)
        if span := self.span:
            if stratum.seen and not stratum.by_time and stratum.usual is None:
                stratum.note_length(ns)
            span.stratum, span.ns, span.first = stratum, ns, not stratum.seen
            self._ended.append(span)
            self.recorded_ns += ns
            self.span = None
        else:
            if stratum.sample is None and stratum.usual is None:
                pieces = self._strata.get(stratum)
                if pieces is not None and pieces.was_cut:
                    stratum = pieces
                if stratum.sample is None and stratum.seen:
                    self.unsampled_ns += ns
            stratum.owed_spans += 1
            stratum.owed_ns += ns
            self.unrecorded_ns += ns
        stratum.seen = True

    def _long_like(self, usual: Stratum, ns: int) -> Stratum:
        alike = (one for one in usual.long_ones if 1 / _ALIKE < ns / one.usual_ns < _ALIKE)
        if (long := next(alike, None)) is None:
            long = Stratum(usual.phase, seen=True, usual_ns=ns, usual=usual)
            usual.long_ones.append(long)
        if long.steps and self.step - long.steps[-1] <= 1:
            # If it goes on like this, it is the new usual.
            usual.note_length(ns)
        long.steps = [*long.steps[-2:], self.step]
        long.total_ns += ns
        if self.span is None and long not in self.missed:
            self.missed.append(long)
        return long

    def set_recording(self, recording: bool, now: int, stall_ns: int = 0) -> None:
        """Inside a span, this cuts it into pieces."""
        whole = self.current
        if whole is not None and recording != self.recording:
            whole = self._pieces_of(whole)
            self.current, whole.stall_ns = whole, max(whole.stall_ns, stall_ns)
            self.end(now)
            self.recording = recording
            self.current, self.since = whole, now
            self.span = RecordedSpan(whole, self.graph_phase) if recording else None
        self.recording = recording

    def note_cut(self) -> None:
        """Recording is about to stop in an operator, and cannot go on until that has ended."""
        if (whole := self.current) is not None:
            self._pieces_of(whole).was_cut = True

    def _pieces_of(self, whole: Stratum) -> Stratum:
        if whole.by_time:
            return whole
        return self._strata.setdefault(whole, Stratum(whole.phase, by_time=True))

    def prepare_samples(self) -> None:
        """Give every span a sample to add its events to; like spans share one."""
        shared: dict[Stratum, Sample] = {}
        for span in self._ended:
            # A stratum's first span is warm-up, and stays apart.
            if span.sample is None:
                span.sample = Sample() if span.first else shared.setdefault(span.stratum, Sample())
        if self.span and self.span.sample is None:
            self.span.sample = Sample()

    def settle(self) -> None:
        """Enter the spans that have ended. All of their events must have been added."""
        self.prepare_samples()
        samples: dict[Sample, RecordedSpan] = {}
        for span in self._ended:
            assert span.sample is not None and span.ns is not None
            span.sample.spans += 1
            span.sample.ns += span.ns
            samples[span.sample] = span
        self._ended = []
        for sample, span in samples.items():
            stratum = span.stratum
            self.tally.absorb(sample.tally)
            self.covered_ns += sample.ns
            self.overhead_ns += min(sample.overhead_ns, sample.ns * 2 / 3)
            if stratum.by_time and sample.ns < stratum.stall_ns / 4:
                # What followed a long wait says nothing about the wait.
                stratum.owed_spans = stratum.owed_ns = stratum.stall_ns = 0
            if not stratum.by_time or sample.ns >= _SHORTEST_PIECE_NS:
                stratum.sample = sample
                if not stratum.by_time and not span.first:
                    stratum.spread.add(sample.tally, sample.spans)
                self._pay(stratum)

    def close(self, now: int) -> dict[str, float]:
        """Scale the last samples over what followed them. Returns each phase's time."""
        phases: Counter[str] = Counter()
        for stratum in self._strata.values():
            for long in stratum.long_ones:
                self._pay(long)
            for long in stratum.long_ones:
                # On a busy machine the same work can take several times as long.
                near = (one for one in stratum.long_ones if one.usual_ns > long.usual_ns / 4)
                long.spread.close(self.tally, stratum.spread, sum(one.owed_spans for one in near))
            for long in stratum.long_ones:
                # Of long spans that were never recorded, only the usual work is known.
                stratum.owed_spans += long.owed_spans
                stratum.owed_ns += long.owed_ns
            self._pay(stratum)
            stratum.spread.close(self.tally, None)
            if stratum.owed_spans and stratum.phase in ("forward", "backward"):
                self.missed_a_pass = True
            phases[stratum.phase] += stratum.total_ns
        # An interrupt can fall between the end of one span and the start of the next.
        phases["other"] += now - sum(phases.values())
        refined = {
            phase: max(0.0, phases[phase] + self.tally.phases[phase].total)
            for phase in {*phases, *self.tally.phases}
        }
        # The events' clock and ours differ by a hair; the sum must not.
        scale = now / (sum(refined.values()) or 1)
        return {phase: ns * scale for phase, ns in refined.items()}

    def _pay(self, stratum: Stratum) -> None:
        sample = stratum.sample
        if sample is None or not stratum.owed_spans or not sample.ns or stratum.may_be_noise:
            return
        time_weight = stratum.owed_ns / sample.ns
        if stratum.by_time:
            # Unrecorded code gets more done in the same time.
            count_weight = stratum.owed_ns / max(sample.ns - sample.overhead_ns, sample.ns / 3)
            self.scaled_by_time = True
        else:
            count_weight = stratum.owed_spans / sample.spans
            stretch = _STRETCH.get(stratum.phase, _STRETCH_OF_A_PASS)
            time_weight = min(time_weight, count_weight * (_ALIKE if stratum.usual else stretch))
        if stratum.spread.samples:
            stratum.spread.stands_for(stratum.owed_spans)
        else:
            add_as_guess(self.tally, sample.tally, count_weight)
        self.tally.absorb(sample.tally, count_weight, time_weight, again=True)
        self.covered_ns += sample.ns * time_weight
        stratum.owed_spans = stratum.owed_ns = stratum.stall_ns = 0
