"""Plays programs against a host clock and one clock for each stream, on every rank."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.simulation.tasks import (
    ALL_REDUCE,
    EVERY_LANE,
    HOST,
    SPARSE_ALL_REDUCE,
    Program,
    Task,
)

COMPUTE, COMMUNICATION, COPY = "compute", "communication", "copy"
DATA, OVERHEAD = "data loading", "host overhead"

_KERNEL_GAP_MS = 0.001
# Device work spills into the next step, so the pace is that of a step between two others.
_STEPS = 4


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
    """One step in a steady run."""

    start: float
    end: float
    spans: list[Span]
    last: Span

    @property
    def step_ms(self) -> float:
        return self.end - self.start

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


def play(programs: Sequence[Program]) -> Playback:
    counts = {sum(task.kind == "collective" for task in program) for program in programs}
    if len(counts) > 1:
        raise DlprofError(
            f"The ranks make between {min(counts)} and {max(counts)} collective calls in this "
            "step, so they cannot be matched. Load the ranks one at a time."
        )
    ranks = [_Rank(number) for number in range(len(programs))]
    runs = [rank.run(program) for rank, program in zip(ranks, programs, strict=True)]
    arrivals = [next(run, None) for run in runs]
    while arrivals[0] is not None:
        latest = _latest(*arrivals)
        arrivals = [_resumed(run, latest) for run in runs]
    # Without a synchronisation the host runs ahead, and the slowest clock sets the pace.
    before, last = max(
        ((rank.ends[-3][lane], rank.ends[-2][lane]) for rank in ranks for lane in rank.ends[-3]),
        key=lambda pair: (round(pair[1].end - pair[0].end, 6), pair[1].lane == HOST, pair[1].end),
    )
    spans = [span for rank in ranks for span in rank.spans if span.end > before.end]
    return Playback(before.end, last.end, spans, last)


class _Rank:
    def __init__(self, number: int) -> None:
        self.number = number
        self.spans: list[Span] = []
        self.ends: list[dict[str, Span]] = []
        self._clocks = {HOST: Span(number, HOST, "", OVERHEAD, 0, 0)}
        self._stream = HOST
        self._pending: list[tuple[str, Span]] = []
        self._awaited: list[Span] = []

    def run(self, program: Program) -> Generator[Span, Span, None]:
        """Yields what each collective waits for here, and is sent the latest of all ranks."""
        for _ in range(_STEPS):
            for task in program:
                if task.kind == "collective":
                    ready = self._ready(task.lane, self._clocks.get(self._stream))
                    self._communicate(task, (yield ready))
                else:
                    self._issue(task)
            self.ends.append(dict(self._clocks))

    def _issue(self, task: Task) -> None:
        host = self._clocks[HOST]
        if task.kind in ("overhead", "work"):
            cause = DATA if task.phase == "data" else COMPUTE if task.kind == "work" else OVERHEAD
            name = task.path[0] if task.path else "the step's end"
            # A gap is whatever ran before the operator, which is not to blame for it.
            self._add(HOST, f"before {name}" if task.name == "T1" else name, cause, host, task.ms)
        elif task.kind in ("kernel", "copy"):
            ready = self._ready(task.lane, *self._awaited)
            gap = _KERNEL_GAP_MS if ready is self._clocks.get(task.lane) else 0
            name = task.operator.name if task.operator else task.name
            cause = COMPUTE if task.kind == "kernel" else COPY
            self._add(task.lane, name, cause, ready, task.ms, gap)
            self._stream, self._awaited = task.lane, []
        elif task.kind == "wait":
            self._awaited += self._next_awaited()
        elif task.lane == EVERY_LANE:
            self._clocks[HOST] = _latest(*self._clocks.values())
        else:
            self._clocks[HOST] = _latest(host, self._clocks.get(task.lane))

    def _next_awaited(self) -> list[Span]:
        """A trace does not say which collective is awaited. Gradients are needed last."""
        later = [one for one in self._pending if one[0] in (ALL_REDUCE, SPARSE_ALL_REDUCE)]
        now = [one for one in self._pending if one not in later]
        self._pending = later if now else []
        return [span for _, span in now or later]

    def _communicate(self, task: Task, ready: Span) -> None:
        span = self._add(task.lane, task.name, COMMUNICATION, ready, task.ms)
        if self._stream != HOST:
            self._pending.append((task.name, span))
        if task.host_share:
            self._add(HOST, task.name, COMMUNICATION, self._clocks[HOST], task.ms * task.host_share)

    def _ready(self, lane: str, *others: Span | None) -> Span:
        return _latest(self._clocks[HOST], self._clocks.get(lane), *others)

    def _add(
        self, lane: str, name: str, cause: str, after: Span, ms: float, gap: float = 0
    ) -> Span:
        span = Span(self.number, lane, name, cause, after.end + gap, after.end + gap + ms, after)
        self._clocks[lane] = span
        self.spans.append(span)
        return span


def _resumed(run: Generator[Span, Span, None], latest: Span) -> Span | None:
    try:
        return run.send(latest)
    except StopIteration:
        return None


def _latest(*spans: Span | None) -> Span:
    return max((span for span in spans if span is not None), key=lambda span: span.end)


def _chain(span: Span | None, since: float) -> Iterator[Span]:
    while span is not None and span.end > since:
        yield span
        span = span.after
