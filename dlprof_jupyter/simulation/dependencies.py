"""Finds what each task waited for. Timestamps end here: they become lengths and delays.

A wait is the time until what is awaited has ended. It is taken out of the task that waits, so the
engine has to find it again.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from dlprof_jupyter.simulation.tasks import (
    ACCUMULATE,
    GLOO_LANE,
    HOST,
    KERNEL_GAP_MS,
    ON_HOST,
    ORIGIN,
    Run,
    Task,
)

# What starts this soon after something else has ended may have been waiting for it.
CLOSE_MS = 0.02
# The device's clock and the host's differ a little.
_SKEW_MS = 0.005
# A shorter gap is Python at work, even while something else runs.
_SHORTEST_WAIT_MS = 0.2
# CUDA queues about a thousand commands, not all of which are in a trace.
_FULL_QUEUE, _SHORTEST_QUEUE = 500, 8
_MOST_SIDE_BY_SIDE = 0.1


@dataclass(slots=True, eq=False)
class Timed:
    """A task as it was recorded."""

    task: Task
    start: float
    end: float
    issued: float = 0.0
    """Its place in the graph: a thread's task at its end, a stream's at its launch."""
    launch: "Timed | None" = None
    call: Any = None
    """The event of a runtime call, or of work on a device."""
    launches: bool = False


def linked(timed: list[Timed], bounds: list[float]) -> Run:
    """One program for what precedes the first bound, and one up to each of the others."""
    links = _Links(timed, bounds[0])
    for bound in bounds[1:-1]:
        for one in [one for one in timed if one.task.lane == HOST and one.start < bound < one.end]:
            timed.append(Timed(replace(one.task, name="cut"), one.start, bound, bound))
            one.start = bound
    run: Run = [[] for _ in bounds]
    run[0].append(Task("overhead", "cut", after=((ORIGIN, bounds[0]),)))
    for key, one in enumerate(sorted(timed, key=lambda one: one.issued)):
        one.task.key = key
        (links.on_thread if one.task.kind in ON_HOST else links.on_stream)(one)
        place = bisect_left(bounds, one.issued - 1e-9)
        run[place if one.task.kind not in ON_HOST else max(place, 1)].append(one.task)
    return run


class _Links:
    def __init__(self, timed: list[Timed], start: float) -> None:
        self._origin = Timed(Task("overhead", "", key=ORIGIN), 0, 0)
        self._start = start
        self._in_turn = _taking_turns(timed)
        self._held_up = _into_full_queue(timed)
        self._threads: dict[str, Timed] = {}
        self._streams: dict[str, Timed] = {}
        self._ended: dict[str, list[Timed]] = defaultdict(list)
        self._by_launch: dict[Any, Timed] = {}
        self._used: dict[str, Timed] = {}
        """The work that each thread launched last."""
        self._awaited: dict[str | None, list[Timed]] = defaultdict(list)
        """By the stream that waits; None is whichever is launched on next."""
        self._exchanges: list[Timed] = []

    def on_thread(self, one: Timed) -> None:
        task = one.task
        awaited = self._by_call(one) if one.call else self._between_calls(one)
        task.after = _after(*((other, min(0.0, one.end - other.end)) for other in awaited))
        task.ms = max(0.0, one.end - max([one.start, *(other.end for other in awaited)]))
        if task.lane not in self._threads and task.lane != HOST:
            task.after += ((ORIGIN, self._start),)
        self._threads[task.lane] = one

    def on_stream(self, one: Timed) -> None:
        task, last = one.task, self._streams.get(one.task.lane)
        awaited = self._awaited.pop(task.lane, [])
        if one.launch:
            awaited += self._awaited.pop(None, [])
            if task.kind == "collective" and one.launch.task.lane in self._used:
                awaited.append(self._used[one.launch.task.lane])
            self._used[one.launch.task.lane] = one
        delays = {other: KERNEL_GAP_MS for other in awaited if other.end <= one.start + _SKEW_MS}
        if last:
            delays[last] = KERNEL_GAP_MS
        if one.launch:
            delays[one.launch] = 0.0
        elif self._threads and not (last and last.issued == one.issued):
            delays[max(self._threads.values(), key=_end)] = 0.0
        ready = max(map(_end, delays), default=self._start)
        if one.start > ready + CLOSE_MS:
            for other in self._just_ended(max(ready, one.start - CLOSE_MS), one.start):
                delays[other] = KERNEL_GAP_MS
        # What ended last keeps its recorded delay, and the others get a usual one.
        binding = max(delays, key=_end, default=self._origin)
        delays = {other: min(ms, one.start - other.end) for other, ms in delays.items()}
        delays[binding] = one.start - binding.end
        if last:
            gap = delays.pop(last)
            task.gap = gap if gap >= 0 else gap / (last.end - last.start)
        task.after, task.ms = _after(*delays.items()), one.end - one.start
        self._streams[task.lane] = one
        if not self._ended[task.lane] or one.end >= self._ended[task.lane][-1].end:
            self._ended[task.lane].append(one)
        if task.lane == GLOO_LANE:
            self._exchanges.append(one)
        elif one.launch:
            self._by_launch[one.call.launch] = one

    def _by_call(self, one: Timed) -> list[Timed]:
        name, end = one.call.name, one.end + _SKEW_MS
        stream = one.call.detail if isinstance(one.call.detail, str) else None
        stated = [self._by_launch[one.call.launch]] if one.call.launch in self._by_launch else []
        used = self._used.get(one.task.lane)
        if one.launches:
            # A launch into a full queue returns when a kernel has left it.
            return self._just_ended(one.start, one.end) if one in self._held_up else []
        if "WaitEvent" in name:
            # DDP's hook waits again after its collective, but on a stream that computes nothing.
            in_hook = used and used.task.top == one.task.top and ACCUMULATE in one.task.path[0]
            if stream or not (in_hook and used and used.task.kind == "collective"):
                self._awaited[stream] += stated if stream else self._streams.values()
            return []
        if stated:
            return stated
        if "StreamSynchronize" not in name and "EventSynchronize" not in name:
            return self._last_ended(end, *self._streams)
        if stream:
            return self._last_ended(end, stream) + self._awaited.get(stream, [])
        guessed = self._last_ended(end, used.task.lane) if used else []
        if any(other.end > max(one.start, one.end - CLOSE_MS) for other in guessed):
            return guessed
        return guessed + self._just_ended(one.start, end)

    def _between_calls(self, one: Timed) -> list[Timed]:
        task = one.task
        if task.name == "drain":
            return self._last_ended(one.end + _SKEW_MS, *self._streams)
        if task.name.startswith("aten::") or task.name == "T4":
            return []
        is_long = one.end - one.start > _SHORTEST_WAIT_MS
        others = [self._threads[lane] for lane in self._in_turn if lane in self._threads]
        others = [other for other in others if other.end > one.start]
        if task.lane != HOST:
            # An idle thread is woken by the step's progress, not by the clock.
            woken = task.name == "T1" and (is_long or task.lane in self._in_turn)
            if task.lane in self._in_turn and not is_long:
                others = [other for other in others if other.task.lane == HOST]
            return sorted(others, key=_end)[-1:] if woken else []
        # Gradients are awaited when backward ends, however early they arrive.
        done = [other for other in self._exchanges if other.end <= one.end]
        if task.phase == "backward" and not (is_long and done and done[-1].end > one.start):
            return others
        self._exchanges = self._exchanges[len(done) :]
        return others + done

    def _last_ended(self, time: float, *lanes: str) -> list[Timed]:
        places = ((lane, bisect_right(self._ended[lane], time, key=_end)) for lane in lanes)
        return [self._ended[lane][place - 1] for lane, place in places if place]

    def _just_ended(self, since: float, time: float) -> list[Timed]:
        """The last work on any stream to end in that interval, if there is any."""
        ended = sorted(self._last_ended(time, *self._streams), key=_end)
        return [other for other in ended[-1:] if other.end > since]


def _taking_turns(timed: list[Timed]) -> list[str]:
    """The main thread, and those that run while it stands still, as autograd's does."""
    moves = [one.end for one in timed if one.task.lane == HOST]
    busy: dict[str, float] = defaultdict(float)
    beside: dict[str, float] = defaultdict(float)
    for one in timed:
        if one.task.kind in ON_HOST and one.task.lane != HOST and one.task.name != "T1":
            busy[one.task.lane] += one.end - one.start
            if bisect_left(moves, one.end) > bisect_right(moves, one.start):
                beside[one.task.lane] += one.end - one.start
    return [HOST, *(lane for lane in busy if beside[lane] <= _MOST_SIDE_BY_SIDE * busy[lane])]


def _into_full_queue(timed: list[Timed]) -> set[Timed]:
    """The slow launches behind a long queue, or one at whose longest most launches are slow."""
    work = [one for one in timed if one.task.kind not in ON_HOST]
    issued, ended = sorted(one.issued for one in work), sorted(map(_end, work))
    queued = {
        one: bisect_left(issued, one.end) - bisect_right(ended, one.end)
        for one in timed
        if one.launches
    }
    quickest = min((one.end - one.start for one in queued), default=0)
    slow = {one for one in queued if one.end - one.start > min(CLOSE_MS, 3 * quickest)}
    longest = max([_SHORTEST_QUEUE, *queued.values()])
    at_longest = {one for one, count in queued.items() if count >= 0.9 * longest}
    if len(at_longest & slow) < max(_SHORTEST_QUEUE, len(at_longest) / 3):
        at_longest = set()
    return {one for one in slow if one in at_longest or queued[one] >= _FULL_QUEUE}


def _end(one: Timed) -> float:
    return one.end


def _after(*delays: tuple[Timed, float]) -> tuple[tuple[int, float], ...]:
    return tuple((one.task.key, ms) for one, ms in delays if one.task.key is not None)
