"""Reads a oneDNN or MKL verbose log of any size.

Real logs repeat a few hundred calls. Each distinct line is parsed once; after that, a line costs
one dictionary lookup on the text before its last comma, and its time is added up with its likes.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from math import inf, nan
from statistics import median_high
from typing import Any, NamedTuple

from dlprof_jupyter.analysis.breakdowns import NS_PER_MS, creation_totals, tables_from
from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.analysis.overlaps import Overlaps
from dlprof_jupyter.analysis.tally import CallSite, Tally
from dlprof_jupyter.base.errors import BadContent
from dlprof_jupyter.formats import verbose_lines
from dlprof_jupyter.formats.verbose_lines import MARKER, MS_PER_UNIT, DamagedLine, Timed
from dlprof_jupyter.profiles.facts import Damage, Environment, Stats
from dlprof_jupyter.profiles.profile import ProfileData

MOST_LINE_BYTES = 16 << 20
MOST_DISTINCT_CALLS = 500_000
_SPANS_AT_A_TIME = 100_000
_MOST_RECORD_CHARACTERS = 64 << 10
_MOST_SHORTCUTS, _MOST_SHORTCUT_BYTES, _MOST_LINE_NUMBERS = 40_000, 1500, 1000
_SIDE_BY_SIDE = "Some MKL calls ran side by side; they count for the time of the busiest thread."

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RANK = re.compile(
    r"\[(?:default|rank|trainer|worker)[ _:=]?(\d{1,6})\]"
    # Open MPI's [job,rank], which may have a [host:pid] after it, and Horovod's [rank].
    r"|\[(?:[^\[\],]{1,300},)?(\d{1,6})\](?:\[[^\[\]]{1,300}\])?<std",
    re.IGNORECASE,
)
_LAST_NUMBER = re.compile(rb",([0-9][0-9.]*+)(?:e[-+]?[0-9]*+)?\Z")
_WORKER = re.compile(rb"TID:([0-9]{1,9})")
_TAIL_BYTES = 16 << 10
_TIMESTAMP = re.compile(rb"_verbose,(?:v\d+,)?(\d{6,}\.\d+),")
_LEADING_TIME = re.compile(rb"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]*")
_NEXT_RECORD = re.compile(r"\r|\[(?:default|rank)\d+\]:$")
_PLAIN_TIMES = re.compile(rb"(?:[0-9]{1,18}+(?:\.[0-9]{0,18}+)?+(?:e-0?[0-9]{1,2})?+\r?,)*+")
_MKL_TIMES = {
    re.compile(rb"\) ([0-9]{1,18}+\.[0-9]{1,9}+)%s CNR" % unit.encode()): factor
    for unit, factor in sorted(MS_PER_UNIT.items(), key=lambda pair: pair[0] not in ("us", "ms"))
}


class _Key(NamedTuple):
    rank: int | None
    operation: str
    call: LibraryCall
    worker: int = 0


class _Volatile(NamedTuple):
    """The columns of a line that change with every call: a logger's time, and oneDNN's."""

    skip: int = 0
    start: int = 0
    end: int = 0


class _Tails(list[bytes]):
    """What follows the last comma of lines that are alike, and any timestamps of theirs."""

    def __init__(self) -> None:
        self.starts: list[bytes] = []

    def clear(self) -> None:
        super().clear()
        self.starts.clear()


class LogReader:
    def __init__(self) -> None:
        self._sums: dict[_Key, list[float]] = {}
        self._facts: dict[str, Any] = {}
        self._damaged: list[int] = []
        self._damaged_count = self._lines_before = 0
        self._earliest, self._latest = inf, -inf
        # From the text before a line's last comma to the list that gathers what follows it.
        self._shortcuts: dict[bytes, _Tails] = {}
        self._gathered: dict[_Key, _Tails] = defaultdict(_Tails)
        self._ignored = _Tails()
        self._overlaps: dict[int | None, Overlaps[_Key]] = defaultdict(Overlaps)
        self._volatile = _Volatile()

    def read(self, blocks: Iterable[bytes]) -> None:
        unfinished = tail = b""
        for block in blocks:
            tail = (tail + block[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            lines = block.split(b"\n")
            lines[0] = unfinished + lines[0]
            if len(lines[0]) > MOST_LINE_BYTES:
                raise BadContent(
                    f"line {self._lines_before + 1} is longer than the limit of "
                    f"{MOST_LINE_BYTES >> 20} MiB"
                )
            unfinished = lines.pop()
            if b"_verbose" in block or b"MKL_" in block or len(block) < 64:
                self._read_lines(lines)
            else:
                self._read_lines(lines[:1])
                self._lines_before += len(lines[1:])
        # Anything after its time makes a call a damaged one.
        self._read_lines([unfinished + b" cut" if _ends_inside_a_time(tail) else unfinished])
        self._share_overlaps(fewest=0)

    def profiles(self, name: str) -> dict[int | None, ProfileData]:
        """One for each rank."""
        if not self._sums:
            raise BadContent(self._why_empty())
        tallies: dict[int | None, Tally] = defaultdict(Tally)
        shares = _shares_of_wall_time(self._sums)
        for (rank, operation, call, _), (calls, ms) in self._sums.items():
            site, share = CallSite(call, call.direction), shares.get((rank, call), 1)
            tallies[rank].add_call(operation, site, share * ms * NS_PER_MS, int(calls))
        damage = [Damage(name, self._damaged_count, self._damaged)] if self._damaged else []
        return {
            rank: ProfileData(
                name=name,
                source="log",
                wall_ms=self._latest - self._earliest if self._earliest < inf else nan,
                stats=Stats(**_library_totals(tally), **creation_totals(tally)),
                environment=Environment(**self._facts),
                notes=[_SIDE_BY_SIDE] if any(one == rank for one, _ in shares) else [],
                damaged=damage,
                **tables_from(tally, rank),
            )
            for rank, tally in tallies.items()
        }

    def _why_empty(self) -> str:
        if self._damaged:
            return (
                f"all {self._damaged_count} of its calls are damaged, from line {self._damaged[0]}"
            )
        if self._facts:
            return "it has a oneDNN or MKL header, but no timed calls"
        return "it is not a saved profile or a Kineto trace, and has no oneDNN or MKL verbose lines"

    def _read_lines(self, lines: list[bytes]) -> None:
        volatile = _find_volatile(lines)
        if volatile != self._volatile or len(self._shortcuts) > _MOST_SHORTCUTS:
            self._shortcuts.clear()
            self._gathered.clear()
            self._volatile = volatile
        unusual = self._gather(lines)
        totals = _totals(self._gathered)
        if volatile.end and totals is not None and not self._note_gathered_spans():
            totals = None
        for times in (*self._gathered.values(), self._ignored):
            times.clear()
        if totals is None:
            # Some time did not parse. Only going line by line can say which.
            totals, unusual = {}, lines
        for key, (calls, ms) in totals.items():
            self._add(key, calls, ms)
        # Calls are logged in order of time, so the two ends of a block hold its extremes.
        if volatile.end:
            for line in (*lines[:64], *lines[-64:]):
                for _, text in _records(line):
                    with suppress(DamagedLine):
                        self._note_time(verbose_lines.parse(text))
        damaged = {line for line in unusual if not self._read_slowly(line)}
        if damaged:
            numbers = [n for n, line in enumerate(lines, self._lines_before + 1) if line in damaged]
            self._damaged_count += len(numbers)
            self._damaged += numbers[: _MOST_LINE_NUMBERS - len(self._damaged)]
        self._lines_before += len(lines)
        self._share_overlaps(_SPANS_AT_A_TIME)

    def _note_gathered_spans(self) -> bool:
        """False if a timestamp is damaged."""
        try:
            spans = [
                (key, [*map(float, tails.starts)], [*map(float, tails)])
                for key, tails in self._gathered.items()
                if tails and key.operation == "exec"
            ]
        except ValueError:
            return False
        for key, starts, times in spans:
            self._overlaps[key.rank].add(key, starts, times)
        return True

    def _share_overlaps(self, fewest: int) -> None:
        for overlaps in self._overlaps.values():
            if len(overlaps) >= fewest:
                for key, ms in overlaps.take_excess().items():
                    self._add(key, 0, -ms)

    def _gather(self, lines: list[bytes]) -> list[bytes]:
        """The hot loop. Returns the lines that have no shortcut and cannot be given one."""
        unusual = []
        find = self._shortcuts.get
        skip, start, end = self._volatile
        for line in lines:
            head, _, tail = line.rpartition(b",")
            if end:
                head = head[skip:start] + head[end:]
            elif skip:
                head = head[skip:]
            times = find(head)
            if times is None:
                if b"_verbose," not in line and b"MKL_VERBOSE" not in line:
                    continue
                times = self._learn(line, head)
                if times is None:
                    unusual.append(line)
                    continue
            times.append(tail)
            if end:
                times.starts.append(line[start:end])
        return unusual

    def _learn(self, line: bytes, head: bytes) -> _Tails | None:
        if len(line) > _MOST_SHORTCUT_BYTES or b"\x1b" in line[-12:] or b",info," in line:
            return None
        records = list(_records(line))
        if len(records) != 1 or (b"MKL_V" not in head and b"_verbose," not in head):
            return None
        rank, text = records[0]
        try:
            timed = verbose_lines.parse(text)
        except DamagedLine:
            return None
        if timed is None:
            # Only where the operation stands before the last comma, and so cannot vary.
            if not re.search(rb"(exec|create\w*):\w+,", head):
                return None
            times = self._ignored
        elif not _fits(line, self._volatile, timed):
            return None
        else:
            times = self._gathered[_Key(rank, timed.operation, timed.call)]
        self._shortcuts[head] = times
        return times

    def _read_slowly(self, line: bytes) -> bool:
        """False if the line holds a damaged call."""
        whole = True
        for rank, text in _records(line):
            try:
                timed = verbose_lines.parse(text)
            except DamagedLine:
                whole = False
                continue
            if timed is None:
                self._facts = verbose_lines.header_facts(text) | self._facts
            else:
                self._add(_Key(rank, timed.operation, timed.call, timed.worker), 1, timed.ms)
                self._note_time(timed)
                if timed.start_ms is not None and timed.operation == "exec":
                    key = _Key(rank, timed.operation, timed.call)
                    self._overlaps[rank].add(key, [timed.start_ms], [timed.ms])
        return whole

    def _note_time(self, timed: Timed | None) -> None:
        if timed is not None and timed.start_ms is not None:
            self._earliest = min(self._earliest, timed.start_ms)
            self._latest = max(self._latest, timed.start_ms + timed.ms)

    def _add(self, key: _Key, calls: int, ms: float) -> None:
        sums = self._sums.setdefault(key, [0, 0.0])
        sums[0] += calls
        sums[1] += ms
        if len(self._sums) > MOST_DISTINCT_CALLS:
            raise BadContent(
                f"it has more than the limit of {MOST_DISTINCT_CALLS:,} distinct calls"
            )


def _records(line: bytes) -> Iterator[tuple[int | None, str]]:
    """Each verbose record in a line, with the rank that its prefix names."""
    text = line.decode(errors="replace")
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    starts = [match.start() for match in MARKER.finditer(text)]
    rank, before = None, 0
    for start, end in pairwise([*starts, len(text)]):
        if start and (named := _RANK.findall(text, before, start)):
            rank = int("".join(named[-1]))
        record = text[start : min(end, start + _MOST_RECORD_CHARACTERS)]
        yield rank, _NEXT_RECORD.split(record, maxsplit=1)[0].rstrip()
        before = start


def _ends_inside_a_time(tail: bytes) -> bool:
    """With no line end to prove a time whole, it must have as many digits as those before it."""
    if _LAST_NUMBER.search(tail) is None:
        return False
    *lines, last = tail.splitlines()
    times = (
        _LAST_NUMBER.search(line) for line in (*(one for one in lines if b"_verbose," in one), last)
    )
    *before, digits = (len(time[1].replace(b".", b"").lstrip(b"0")) for time in times if time)
    return tail.endswith(b".") or digits < median_high(before or [0])


def _find_volatile(lines: list[bytes]) -> _Volatile:
    middle = len(lines) // 2
    for line in lines[middle : middle + 200]:
        if b"_verbose," in line and b",exec," in line:
            leading, stamp = _LEADING_TIME.match(line), _TIMESTAMP.search(line)
            return _Volatile(leading.end() if leading else 0, *(stamp.span(1) if stamp else ()))
    return _Volatile()


def _fits(line: bytes, volatile: _Volatile, timed: Timed) -> bool:
    """Whether the line differs from its likes only in its time and in the volatile columns."""
    leading, stamp = _LEADING_TIME.match(line), _TIMESTAMP.search(line)
    if volatile.skip != (leading.end() if leading else 0):
        return False
    if timed.call.library == "mkl":
        # The last argument of these routines is part of the problem, and follows the last comma.
        sized = (
            timed.call.kind.startswith(("gemm", "gemv", "dot")) and "strided" not in timed.call.kind
        )
        return sized and not volatile.end and _mkl_ms([line.rpartition(b",")[2]]) is not None
    if timed.start_ms is not None and stamp is None:
        return False
    same_columns = (stamp.span(1) if stamp else (0, 0)) == volatile[1:]
    return same_columns and _onednn_ms([line.rpartition(b",")[2]]) is not None


def _totals(gathered: dict[_Key, _Tails]) -> dict[_Key, tuple[int, float]] | None:
    """Calls and milliseconds of each key; None if any gathered text is not a plain time."""
    totals = {}
    for key, tails in gathered.items():
        is_mkl = key.call.library == "mkl"
        for worker, times in (_by_worker(tails) if is_mkl else {0: tails}).items():
            if not times:
                continue
            ms = _mkl_ms(times) if is_mkl else _onednn_ms(times)
            if ms is None:
                return None
            totals[key._replace(worker=worker)] = len(times), ms
    return totals


def _by_worker(tails: list[bytes]) -> dict[int, list[bytes]]:
    if b"".join(tails).count(b"TID:0 ") == len(tails):
        return {0: tails}
    grouped = defaultdict(list)
    for tail in tails:
        grouped[int(found[1]) if (found := _WORKER.search(tail)) else 0].append(tail)
    return grouped


def _shares_of_wall_time(
    sums: dict[_Key, list[float]],
) -> dict[tuple[int | None, LibraryCall], float]:
    """What part of their added time calls took, where several of MKL's threads made them.

    MKL prints no time of day. Threads that made the same call ran side by side, and so did
    those that each had calls of their own, as the tiles of an uneven split are.
    """
    threads: dict[tuple[int | None, LibraryCall], dict[int, float]] = defaultdict(dict)
    for key, (_, ms) in sums.items():
        if key.call.library == "mkl" and ms > 0:
            threads[key.rank, key.call][key.worker] = ms
    groups = defaultdict(list)
    for (rank, call), times in threads.items():
        groups[rank, call if len(times) > 1 else call.kind].append(call)
    shares: dict[tuple[int | None, LibraryCall], float] = {}
    for (rank, _), calls in groups.items():
        busy: dict[int, float] = defaultdict(float)
        for call in calls:
            for worker, ms in threads[rank, call].items():
                busy[worker] += ms
        if len(busy) > 1:
            share = max(busy.values()) / sum(busy.values())
            shares |= {(rank, call): share for call in calls}
    return shares


def _onednn_ms(tails: list[bytes]) -> float | None:
    return sum(map(float, tails)) if _PLAIN_TIMES.fullmatch(b",".join(tails) + b",") else None


def _mkl_ms(tails: list[bytes]) -> float | None:
    text, found, ms = b"".join(tails), 0, 0.0
    # An underscore would be the marker of a second record on the same line.
    for pattern, factor in () if b"_" in text else _MKL_TIMES.items():
        times = pattern.findall(text)
        found, ms = found + len(times), ms + factor * sum(map(float, times))
        if found == len(tails):
            return ms
    return None


def _library_totals(tally: Tally) -> dict[str, Any]:
    """A library with no line in the log may simply not have been switched on: unknown, not 0."""
    totals: dict[str, float] = defaultdict(float)
    for site, sums in tally.calls.items():
        totals[f"{site.call.library}_ms"] += sums.total / NS_PER_MS
    return totals
