"""`dl.load`: tells files apart by their content, and puts ranks together."""

import gc
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import msgspec
import pandas as pd

from dlprof_jupyter.analysis.ranks import clock_offsets, slowest_of
from dlprof_jupyter.base.errors import ArgumentError, BadContent, DlprofError
from dlprof_jupyter.base.progress import progress_bar
from dlprof_jupyter.base.units import duration
from dlprof_jupyter.formats import kineto_json
from dlprof_jupyter.formats.kineto import read_trace
from dlprof_jupyter.formats.opening import Content, joined
from dlprof_jupyter.formats.verbose_log import LogReader
from dlprof_jupyter.profiles import saved
from dlprof_jupyter.profiles.profile import ProfileData, from_saved, tables_of
from dlprof_jupyter.profiles.tables import SCHEMAS, stacked

PathLike = str | os.PathLike[str]
_Part = tuple[int | None, ProfileData]

_JSON_START = re.compile(rb'\s*(\{\s*["}]|\[\s*[\[{\]"])')
_TRACE_KEY = re.compile(rb'"(traceEvents|ph|schemaVersion|deviceProperties)"\s*:')
_LOG_MARKER = re.compile(rb"_verbose,|MKL_VERBOSE ")
_SOURCES = {"log": "a verbose log", "trace": "a trace", "run": "a recording"}


def load(path_or_paths: PathLike | Iterable[PathLike]) -> ProfileData:
    """Read a saved profile, a verbose log or Kineto traces; a list or a folder holds ranks."""
    given = _as_paths(path_or_paths)
    paths, skipped = [], []
    for path in given:
        with _naming(path):
            found, others = _files_in(path) if path.is_dir() else ([path], [])
        paths += found
        skipped += others
    paths = list({os.path.realpath(path): path for path in paths}.values())
    size = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
    parts: list[_Part] = []
    with progress_bar("Reading", size) as bar, _collector_paused():
        for path in paths:
            with _naming(path):
                parts += _read(path, bar.update, alone=len(paths) == 1)
            if parts[-1][1].source != parts[0][1].source:
                sources = (parts[-1][1].source, parts[0][1].source)
                kinds = [words for source, words in _SOURCES.items() if source in sources]
                raise DlprofError(
                    f"Cannot read {path} together with {paths[0]}: one is {kinds[0]} and the "
                    f"other {kinds[1]}. Load them one at a time."
                )
    name = _printable(given[0].absolute().name if len(given) == 1 else f"{len(paths)} files")
    profile = parts[0][1] if len(parts) == 1 else merged(parts, name)
    if skipped:
        listed = _printable(", ".join(path.name for path in skipped[:5]))
        profile.notes.append(f"{len(skipped)} other files in the folder were not read: {listed}.")
    return profile


def _as_paths(given: object) -> list[Path]:
    listed = (
        given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    )
    paths = []
    for path in listed:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
            raise ArgumentError(f"load needs a path or a list of paths, not {path!r:.80}.")
        paths.append(Path(os.path.expanduser(path)))
    if not paths:
        raise ArgumentError("load needs at least one path, but the list is empty.")
    return paths


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except BadContent as cause:
        raise DlprofError(f"Cannot read {path}: {cause}.") from None
    except OSError as error:
        raise DlprofError(f"Cannot read {path}: {error.strerror or error}.") from None
    except MemoryError:
        raise DlprofError(f"Cannot read {path}: it does not fit in memory.") from None


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Reading makes many objects and no garbage cycles."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _kind(start: bytes) -> str:
    if start.startswith(saved.MAGIC):
        return "saved"
    if _JSON_START.match(start) and _TRACE_KEY.search(start):
        return "trace"
    return "log" if _LOG_MARKER.search(start) else "unknown"


def _files_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's traces, or failing those its logs; and the files that are left."""
    files = sorted(
        (path for path in folder.iterdir() if path.is_file() and not path.name.startswith(".")),
        key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path.name),
    )
    kinds = {}
    for path in files:
        try:
            content = Content(path, lambda _: None)
            kinds[path] = _kind(next(iter(content), b""))
            if content.cut_short and kinds[path] == "unknown":
                raise BadContent("its compressed data was cut short")
        except BadContent as cause:
            # Damaged compressed data may well be a rank, and a missing rank would go unnoticed.
            if path.suffix in (".gz", ".bz2", ".xz", ".zst"):
                raise BadContent(f"in {path.name}, {cause}") from None
            kinds[path] = "unknown"
    for wanted in ("trace", "log", "saved"):
        if found := [path for path in files if kinds[path] == wanted]:
            return found, [path for path in files if path not in found]
    raise BadContent("the folder holds no trace, verbose log or saved profile")


def _read(path: Path, on_progress: Callable[[int], object], alone: bool) -> list[_Part]:
    content = Content(path, on_progress)
    rest = iter(content)
    start = next(rest, b"")
    blocks, kind, name = chain([start], rest), _kind(start), _printable(path.name)
    if kind in ("saved", "trace"):
        whole = joined(blocks, path)
        if content.cut_short:
            raise BadContent("its compressed data was cut short")
        if kind == "trace":
            return [read_trace(kineto_json.decode(whole), name)]
        profile = from_saved(*saved.parse(whole))
        rank = _only_rank_of(profile)
        if not alone and rank is None:
            raise BadContent(
                "it is a saved profile, which cannot be joined with other files unless it is "
                "that of one rank"
            )
        return [(rank, profile)]
    if kind == "unknown" and b"\0" in start[:8192]:
        raise BadContent("it is a binary file, not a log, a trace or a saved profile")
    reader = LogReader()
    reader.read(blocks)
    try:
        parts = list(reader.profiles(name).items())
    except BadContent:
        if content.cut_short:
            raise BadContent("its compressed data was cut short") from None
        if not start.strip():
            raise BadContent("it is empty") from None
        if kind == "unknown" and _JSON_START.match(start):
            raise BadContent("it looks like JSON, but not like a Kineto trace") from None
        raise
    if content.cut_short:
        parts[0][1].notes.append(f"{name} was cut short; this is what it holds up to the cut.")
    return parts


def _only_rank_of(profile: ProfileData) -> int | None:
    tables = [table for table in tables_of(profile).values() if "rank" in table]
    ranks = {rank for table in tables for rank in table["rank"].dropna().unique()}
    return int(ranks.pop()) if len(ranks) == 1 else None


def merged(parts: list[_Part], name: str) -> ProfileData:
    """Tables hold every rank. Single figures are those of the slowest, which sets the pace."""
    notes = list(dict.fromkeys(note for _, profile in parts for note in profile.notes))
    one_job = len({rank for rank, _ in parts}) == len(parts)
    if not one_job:
        parts = list(enumerate(profile for _, profile in parts))
        notes.append("The files do not state distinct ranks, so they are numbered in order.")
    parts = sorted(parts, key=lambda part: part[0] or 0)
    ranks, profiles = [rank for rank, _ in parts], [profile for _, profile in parts]
    world_size = profiles[0].environment.world_size
    if profiles[0].source == "run" and world_size and world_size > len(parts):
        notes.append(f"The job had {world_size} ranks, of which {len(parts)} were loaded.")
    shared = clock_offsets(profiles, one_job)
    offsets = shared or [0.0] * len(parts)
    named = [place for place, rank in enumerate(ranks) if rank is not None]
    place = named[slowest_of([profiles[n] for n in named], [offsets[n] for n in named])]
    slowest = profiles[place]
    stats = msgspec.structs.replace(slowest.stats, slowest_rank=ranks[place], origin_ns=None)
    if shared:
        slowest = _over_the_job(slowest, profiles, shared, notes)
        first = profiles[shared.index(0)].stats.origin_ns
        stats = msgspec.structs.replace(stats, origin_ns=first)
    elif slowest.source == "trace":
        notes.append("The traces share no clock, so each is timed from its own start.")
    tables = {
        table: stacked(
            table,
            [
                _moved(tables_of(part)[table], offset).assign(rank=rank)
                for (rank, part), offset in zip(parts, offsets, strict=True)
            ],
        )
        for table, columns in SCHEMAS.items()
        if "rank" in columns
    }
    damaged = {(one.file, one.count): one for profile in profiles for one in profile.damaged}
    return replace(
        slowest,
        name=name,
        stats=stats,
        notes=notes,
        damaged=list(damaged.values()),
        **tables,  # type: ignore[arg-type]
    )


def _over_the_job(
    slowest: ProfileData, profiles: list[ProfileData], offsets: list[float], notes: list[str]
) -> ProfileData:
    """The job lasts from the first rank's start to the last rank's end."""
    wall = max(offset + profile.wall_ms for offset, profile in zip(offsets, profiles, strict=True))
    outside, phases = wall - slowest.wall_ms, slowest.phases.copy()
    phases.loc[phases["phase"] == "other", "total_ms"] += outside
    if outside > 0.05 * wall:
        notes.append(
            f"The wall time is the whole job's. {duration(outside)} of it lies outside the "
            "slowest rank's trace, and counts as other."
        )
    return replace(slowest, wall_ms=wall, phases=phases)


def _moved(table: pd.DataFrame, offset: float) -> pd.DataFrame:
    times = table.columns.intersection(["start_ms", "time_ms"])
    return table.assign(**{column: table[column] + offset for column in times})


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()
