"""Plays the graphs of all ranks: a task starts when all that it waits for has ended."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import inf
from statistics import median

from dlprof_jupyter.simulation.tasks import HOST, ON_HOST, ORIGIN, Run, Task

COMPUTE, COMMUNICATION, COPY = "compute", "communication", "copy"
DATA, OVERHEAD = "data loading", "host overhead"
_CAUSES = {
    "overhead": OVERHEAD,
    "work": COMPUTE,
    "kernel": COMPUTE,
    "copy": COPY,
    "collective": COMMUNICATION,
}
_NOTABLE_SHARE = 0.01


@dataclass(slots=True, eq=False)
class Span:
    rank: int
    lane: str
    name: str
    cause: str
    start: float
    end: float
    after: "Span | None" = None
    """What it had to wait for last."""


@dataclass(frozen=True)
class Playback:
    """The last step of a run."""

    step_ms: float
    behind_ms: float
    """How much further the devices fell behind the host in each step."""
    sustained_ms: float
    """The host's time with all of that: the pace of a long run."""
    spans: list[Span]
    last: Span

    @property
    def start(self) -> float:
        return self.end - self.step_ms

    @property
    def end(self) -> float:
        return self.last.end

    def critical_path(self) -> list[Span]:
        return list(_chain(self.last, self.start))[::-1]

    def idle(self, rank: int) -> dict[str, float]:
        """The time in which a rank computes nothing, by what its next computation waited for."""
        causes: Counter[str] = Counter()
        reached = self.start
        computing = (one for one in self.spans if one.rank == rank and one.cause == COMPUTE)
        for span in sorted(computing, key=lambda one: one.start):
            self._blame(span.after, rank, reached, min(span.start, self.end), causes)
            reached = max(reached, span.end)
        self._blame(self.last, rank, reached, self.end, causes)
        return {cause: ms for cause, ms in causes.most_common() if ms > 1e-9}

    @staticmethod
    def _blame(last: Span | None, rank: int, start: float, end: float, into: Counter[str]) -> None:
        left = end - start
        if left <= 0:
            return
        for span in _chain(last, start):
            shared = max(0.0, min(span.end, end) - max(span.start, start))
            into[span.cause if span.rank == rank else "other ranks"] += shared  # type: ignore[assignment]
            left -= shared
        into["gaps between kernels"] += left  # type: ignore[assignment]


def play(runs: Sequence[Run], behind_ms: float = inf) -> Playback:
    """The step is the host's, of the median rank, and lasts until the devices have fallen no more
    than `behind_ms` further behind.
    """
    ranks = [_Rank(number) for number in range(len(runs))]
    plays = [rank.play(run) for rank, run in zip(ranks, runs, strict=True)]
    arrivals = [next(one, None) for one in plays]
    while arrivals[0] is not None:
        latest = max(filter(None, arrivals), key=lambda span: span.end)
        arrivals = [_resumed(one, latest) for one in plays]
    host_ms = median(rank.host_ms for rank in ranks)
    # A lead that grows in one step and not in another is only jitter on the host.
    behind = max(0.0, median(min(b - a for a, b in pairwise(rank.leads)) for rank in ranks))
    extra = max(0.0, behind - behind_ms)
    middle = sorted(ranks, key=lambda rank: rank.host_ms)[len(ranks) // 2]
    last = middle.device if extra > _NOTABLE_SHARE * host_ms else middle.clocks[HOST]
    spans = [span for rank in ranks for span in rank.spans if span.end > last.end - host_ms - extra]
    return Playback(host_ms + extra, behind, host_ms + behind, spans, last)


class _Rank:
    def __init__(self, number: int) -> None:
        self.number = number
        self.spans: list[Span] = []
        self._origin = Span(number, HOST, "", OVERHEAD, 0, 0)
        self.device = replace(self._origin, end=-inf)
        self.clocks: dict[str, Span] = {}
        self.host_ms = 0.0
        self.leads: list[float] = []
        """How far the host is ahead of the devices at the end of each step."""
        self._by_key: dict[int | None, Span] = {ORIGIN: self._origin}

    def play(self, run: Run) -> Generator[Span, Span, None]:
        """Yields when it is ready for a collective, and is sent the latest of all ranks."""
        for program in run:
            began = self.clocks.get(HOST, self._origin).end
            for task in program:
                start, after = self._ready(task)
                if task.meets:
                    latest = yield replace(after, end=start, start=start, after=after)
                    start, after = latest.end, latest.after or after
                self._add(task, start, after)
            self.host_ms = self.clocks[HOST].end - began
            self.leads.append(max(0.0, self.device.end - self.clocks[HOST].end))

    def _ready(self, task: Task) -> tuple[float, Span]:
        start, after = -inf, self._origin
        if last := self.clocks.get(task.lane):
            gap = task.gap if task.gap >= 0 else task.gap * (last.end - last.start)
            start, after = last.end + gap, last
        for key, delay in task.after:
            if (span := self._by_key[key]).end + delay > start:
                start, after = span.end + delay, span
        return start, after

    def _add(self, task: Task, start: float, after: Span) -> None:
        name, cause = task.name, _CAUSES[task.kind]
        if task.kind in ON_HOST:
            cause = DATA if task.phase == "data" else cause
            name = task.path[0] if task.path else "the step's end"
            # A gap is whatever ran before the operator, which is not to blame for it.
            name = f"before {name}" if task.name == "T1" else name
        elif task.operator:
            name = task.operator.name
        span = Span(self.number, task.lane, name, cause, start, start + task.ms, after)
        self.clocks[task.lane] = self._by_key[task.key] = span
        self.spans.append(span)
        if task.kind not in ON_HOST and span.end > self.device.end:
            self.device = span
        if task.host_share:
            taken = Task("collective", task.name, task.ms * task.host_share)
            self._add(taken, self.clocks[HOST].end, self.clocks[HOST])


def _resumed(run: Generator[Span, Span, None], latest: Span) -> Span | None:
    try:
        return run.send(latest)
    except StopIteration:
        return None


def _chain(span: Span | None, since: float) -> Iterator[Span]:
    """Back from `span`. A kernel can start before its launch returns, so spans are cut to fit."""
    until = inf
    while span is not None and min(span.end, until) > since:
        yield span if span.end <= until else replace(span, end=until)
        until = min(until, span.start)
        span = span.after
