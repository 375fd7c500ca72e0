"""Where on the timeline a library call is drawn: in time that its operator spent in no other."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dlprof_jupyter.analysis.events import Event
from dlprof_jupyter.analysis.library_calls import LibraryCall

_Gap = tuple[int, int]

# MKL rounds its times to three digits, so a call can seem longer than the gap that it ran in.
_FITTING_SHARE = 0.98


class TiedCall(NamedTuple):
    call: LibraryCall
    op: Event
    length: int
    start: int | None = None
    """As the library printed it, on the events' clock. MKL prints none."""


def placed(calls: Sequence[TiedCall], events: Iterable[Event]) -> Iterator[TiedCall]:
    """Each call with a start, in order, and crossing neither another call nor an event."""
    children: dict[Event, list[Event]] = defaultdict(list)
    for event in events if calls else ():
        if event.parent is not None:
            children[event.parent].append(event)
    lengths: dict[Event, int] = defaultdict(int)
    for one in calls:
        lengths[one.op] += one.length
    hosts = {op: _host(op, length, children) for op, length in lengths.items()}
    by_host: dict[Event, list[TiedCall]] = defaultdict(list)
    for one in calls:
        by_host[hosts[one.op]].append(one._replace(op=hosts[one.op]))
    for host, own in by_host.items():
        yield from reversed(list(_from_the_end(own, _gaps(host, children[host]))))


def _host(op: Event, length: int, children: dict[Event, list[Event]]) -> Event:
    """Calls that outlast an operator's own time were made further in."""
    while op.own < _FITTING_SHARE * length and children[op]:
        longest = max(children[op], key=lambda child: child.end - child.start)
        if longest.end - longest.start <= op.own:
            break
        op = longest
    return op


def _gaps(op: Event, children: list[Event]) -> list[_Gap]:
    gaps, reached = [], op.start
    for child in children:
        gaps.append((reached, child.start))
        reached = max(reached, child.end)
    return [(start, end) for start, end in (*gaps, (reached, op.end)) if end > start]


def _from_the_end(calls: list[TiedCall], gaps: list[_Gap]) -> Iterator[TiedCall]:
    """A call with no start goes as late as it can: its arguments are prepared before it."""
    for one in reversed(calls):
        if not gaps:
            return
        index = _best_gap(one, gaps)
        first, last = gaps[index]
        end = last if one.start is None else min(last, max(first, one.start) + one.length)
        start = max(first, end - one.length)
        gaps[index:] = [(first, start)] if start > first else []
        if end > start:
            yield one._replace(start=start, length=end - start)


def _best_gap(one: TiedCall, gaps: list[_Gap]) -> int:
    latest_first = range(len(gaps) - 1, -1, -1)
    if one.start is not None:
        middle = one.start + one.length // 2
        return next((n for n in latest_first if gaps[n][0] <= middle), 0)
    for n in latest_first:
        if gaps[n][1] - gaps[n][0] >= _FITTING_SHARE * one.length:
            return n
    return max(latest_first, key=lambda n: gaps[n][1] - gaps[n][0])
