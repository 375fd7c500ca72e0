"""Accounts for all of the run's time, recorded or not.

The run is cut into spans: a batch fetch, a forward pass, a backward pass, an optimizer step, or
the gap between two of them. Every span is timed. Spans that play the same part in their step form
a stratum, and the recorded spans of a stratum stand for its unrecorded ones.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from dlprof_jupyter.analysis.tally import Tally

# How much slower than its sample a span may be before the rest counts as unexplained. A pass
# through the model is all operators; a gap or a fetch may hold a checkpoint or a wait.
_STRETCH = {"data": 1.25, "other": 1.25}
_STRETCH_OF_A_PASS = 4.0
# A piece shorter than this is the tail of its span, not a stretch that stands for the rest.
_SHORTEST_PIECE_NS = 5_000_000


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
        self.scaled_by_time = False
        self._strata: dict[Hashable, Stratum] = {}
        self._current: Stratum | None = None
        self._since = 0
        self._graph_phase = "forward"
        self._ended: list[RecordedSpan] = []

    @property
    def phase(self) -> str | None:
        return self._current.phase if self._current else None

    def begin(self, key: Hashable, phase: str, now: int, graph_phase: str = "forward") -> None:
        stratum = self._strata.get(key)
        if stratum is None:
            stratum = self._strata[key] = Stratum(phase)
        self._current, self._since, self._graph_phase = stratum, now, graph_phase
        if self.recording:
            self.span = RecordedSpan(stratum, graph_phase)

    def end(self, now: int) -> None:
        stratum, self._current = self._current, None
        if stratum is None:
            return
        ns = now - self._since
        stratum.total_ns += ns
        if span := self.span:
            span.stratum, span.ns, span.first = stratum, ns, not stratum.seen
            self._ended.append(span)
            self.recorded_ns += ns
            self.span = None
        else:
            pieces = self._strata.get(stratum)
            if stratum.sample is None and pieces is not None and pieces.was_cut:
                stratum = pieces
            if stratum.sample is None and stratum.seen:
                self.unsampled_ns += ns
            stratum.owed_spans += 1
            stratum.owed_ns += ns
            self.unrecorded_ns += ns
        stratum.seen = True

    def set_recording(self, recording: bool, now: int, stall_ns: int = 0) -> None:
        """Inside a span, this cuts it into pieces."""
        whole = self._current
        if whole is not None and recording != self.recording:
            whole = self._pieces_of(whole)
            self._current, whole.stall_ns = whole, max(whole.stall_ns, stall_ns)
            self.end(now)
            self.recording = recording
            self._current, self._since = whole, now
            self.span = RecordedSpan(whole, self._graph_phase) if recording else None
        self.recording = recording

    def note_cut(self) -> None:
        """Recording is about to stop in an operator, and cannot go on until that has ended."""
        if (whole := self._current) is not None:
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
        samples: dict[Sample, Stratum] = {}
        for span in self._ended:
            assert span.sample is not None and span.ns is not None
            span.sample.spans += 1
            span.sample.ns += span.ns
            samples[span.sample] = span.stratum
        self._ended = []
        for sample, stratum in samples.items():
            self.tally.absorb(sample.tally)
            self.covered_ns += sample.ns
            self.overhead_ns += min(sample.overhead_ns, sample.ns * 2 / 3)
            if stratum.by_time and sample.ns < stratum.stall_ns / 4:
                # What followed a long wait says nothing about the wait.
                stratum.owed_spans = stratum.owed_ns = stratum.stall_ns = 0
            if not stratum.by_time or sample.ns >= _SHORTEST_PIECE_NS:
                stratum.sample = sample
                self._pay(stratum)

    def close(self, now: int) -> dict[str, float]:
        """Scale the last samples over what followed them. Returns each phase's time."""
        phases: Counter[str] = Counter()
        for stratum in self._strata.values():
            self._pay(stratum)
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
        if sample is None or not stratum.owed_spans or not sample.ns:
            return
        time_weight = stratum.owed_ns / sample.ns
        if stratum.by_time:
            # Unrecorded code gets more done in the same time.
            count_weight = stratum.owed_ns / max(sample.ns - sample.overhead_ns, sample.ns / 3)
            self.scaled_by_time = True
        else:
            count_weight = stratum.owed_spans / sample.spans
            stretch = _STRETCH.get(stratum.phase, _STRETCH_OF_A_PASS)
            time_weight = min(time_weight, count_weight * stretch)
        self.tally.absorb(sample.tally, count_weight, time_weight, again=True)
        self.covered_ns += sample.ns * time_weight
        stratum.owed_spans = stratum.owed_ns = stratum.stall_ns = 0
