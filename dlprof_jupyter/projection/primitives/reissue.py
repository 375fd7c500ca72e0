"""Runs one logged call again, alone and warm, and reads the library's own timer.

No recipe is trusted: what torch ran is read back from the library's log, and counts only if it is
the logged problem. Call this in a worker process, since a strange shape may crash the library.
"""

import functools
import re
import statistics
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.analysis.library_costs import UNREADABLE, base_kind
from dlprof_jupyter.capture.library_log import LibraryLog, timed_lines
from dlprof_jupyter.formats.verbose_lines import Timed
from dlprof_jupyter.projection.primitives import layouts, problems
from dlprof_jupyter.projection.primitives.benchdnn import time_with_benchdnn
from dlprof_jupyter.projection.primitives.recipes import RECIPES
from dlprof_jupyter.projection.primitives.tensors import Run
from dlprof_jupyter.trials.timing import sample

_FEWEST_CALLS, _MOST_CALLS = 2, 500
_QUANTILE = 0.1
_SHORTEST_SECONDS = 0.002
# oneDNN's clock ticks in microseconds, so a low quantile of a very short call is one tick, or none.
_RESOLVED_MS = 0.005
_REFUSALS = (RuntimeError, TypeError, AttributeError, MemoryError, *UNREADABLE)
# What a benchdnn case leaves out.
_UNSPOKEN = re.compile(r"attr-(?!post-ops|scratchpad|fpmath)([a-z-]+)")

_log = functools.cache(LibraryLog)


@dataclass(frozen=True)
class PrimitiveTiming:
    ms: float | None
    """Of one call, at best. None if it was not replayed."""
    implementation: str | None
    reason: str | None
    """Why it was not replayed."""
    timer: Literal["onednn", "mkl", "benchdnn"]
    differs: str | None = None
    """The layouts, post-ops or types that could not be matched."""


class _NotReplayed(Exception):
    pass


def call_of(row: Any) -> LibraryCall:
    """From a row of `Profile.primitives`: a Series, a mapping or one of `itertuples`."""
    values = row._asdict() if isinstance(row, tuple) else row  # type: ignore[attr-defined]
    known = {name: values.get(name) for name in LibraryCall.__struct_fields__}
    return LibraryCall(**{name: text for name, text in known.items() if isinstance(text, str)})


def replay_primitive(call: LibraryCall, seconds: float, most_bytes: int) -> PrimitiveTiming:
    timer: Literal["onednn", "mkl"] = "mkl" if call.library == "mkl" else "onednn"
    try:
        _check(call, most_bytes)
        if result := time_with_benchdnn(call, seconds, torch.get_num_threads()):
            left_out = "+".join(_UNSPOKEN.findall(call.attributes))
            differs = _in_words({"attributes": (left_out, "none")} if left_out else {})
            return PrimitiveTiming(*result, None, "benchdnn", differs)
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            run, replayed = _closest(call)
            ms = _best_ms(run, replayed, seconds)
    except _NotReplayed as refusal:
        return PrimitiveTiming(None, None, str(refusal), timer)
    differs = _in_words(problems.differences(call, replayed))
    return PrimitiveTiming(ms, replayed.implementation, None, timer, differs)


def _check(call: LibraryCall, most_bytes: int) -> None:
    if not call.engine.startswith("cpu") or "gpu" in call.engine:
        raise _NotReplayed("it ran on a GPU")
    try:
        if re.search(r"-\d|\d{19}", call.problem):
            raise ValueError(call.problem)
        needed = problems.needed_bytes(call)
    except UNREADABLE:
        raise _NotReplayed("the log does not give its sizes") from None
    if needed > most_bytes:
        raise _NotReplayed("it needs too much memory")


def _closest(call: LibraryCall) -> tuple[Run, LibraryCall]:
    """The attempt that issues the logged problem with the fewest differences, and its call."""
    if not (_log().has_mkl if call.library == "mkl" else _log().has_onednn):
        raise _NotReplayed("its library's timer cannot be read here")
    best: tuple[int, Run, LibraryCall] | None = None
    with suppress(*UNREADABLE):
        wanted = problems.identity(call)
        for prepare in RECIPES[call.library, base_kind(call.kind)](call):
            with suppress(*_REFUSALS):
                run = prepare()
                for line in _lines_of(run):
                    if _identity(line.call) == wanted:
                        distance = _distance(call, line.call)
                        if best is None or distance < best[0]:
                            best = distance, run, line.call
            if best and best[0] == 0:
                break
    if best is None:
        raise _NotReplayed(f"torch cannot issue this {call.kind} here")
    return best[1:]


def _identity(call: LibraryCall) -> Hashable:
    try:
        return problems.identity(call)
    except UNREADABLE:
        return None


def _distance(logged: LibraryCall, replayed: LibraryCall) -> int:
    """Block sizes do not count, as no other attempt could change them."""
    return sum(
        1 if name.endswith("layout") else 10
        for name, (theirs, ours) in problems.differences(logged, replayed).items()
        if not name.endswith("layout") or layouts.family(theirs) != layouts.family(ours)
    )


def _best_ms(run: Run, replayed: LibraryCall, seconds: float) -> float:
    seconds = max(seconds, _SHORTEST_SECONDS)
    repeat = partial(sample, run, seconds, fewest=_FEWEST_CALLS, most=_MOST_CALLS)
    times = sorted(line.ms for line in _lines_of(repeat) if line.call == replayed)
    if len(times) < _FEWEST_CALLS or not any(times):
        raise _NotReplayed("the library's timer gave no reading")
    low = times[int(_QUANTILE * len(times))]
    if low < _RESOLVED_MS and replayed.library == "onednn":
        return statistics.fmean(min(ms, low + _RESOLVED_MS) for ms in times)
    return low


def _lines_of(run: Run) -> list[Timed]:
    _log().start()
    try:
        run()
    finally:
        text = _log().stop()
    # A call that MKL makes on a worker thread is one thread's share of some other problem.
    return [line for _, line in timed_lines(text) if line.operation == "exec" and not line.worker]


def _in_words(differences: dict[str, tuple[str, str]]) -> str | None:
    parts = (f"{name} {ours} (logged {theirs})" for name, (theirs, ours) in differences.items())
    return ", ".join(parts) or None
