"""Sets each oneDNN and MKL call of a profile against its time alone."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.base.dtypes import find_dtype
from dlprof_jupyter.projection.primitives.reissue import (
    PrimitiveTiming,
    call_of,
    replay_primitive,
)
from dlprof_jupyter.projection.replay.calls import Refusal
from dlprof_jupyter.projection.replay.replayer import Replayer
from dlprof_jupyter.projection.replay.stopwatch import identity_of, most_bytes

Timings = Mapping[LibraryCall, PrimitiveTiming | Refusal]

_SECONDS_EACH = 0.01


def time_primitive(call: LibraryCall) -> PrimitiveTiming:
    return replay_primitive(call, _SECONDS_EACH, most_bytes())


def rebuilt(primitives: pd.DataFrame, replayer: Replayer, threads: int) -> Timings:
    """For a bare log, whose operators are not known."""
    longest_first = primitives.sort_values("total_ms", ascending=False).itertuples()
    return replayer.measure(time_primitive, map(call_of, longest_first), threads, "Replaying")


def seen_inside(primitives: pd.DataFrame, times: Mapping[str, float]) -> Timings:
    """From what the libraries logged while the operators were replayed."""
    return {
        call: PrimitiveTiming(times[identity], call.implementation, None, "onednn")
        if (identity := identity_of(call)) in times
        else Refusal("no replayed operator made this call")
        for call in map(call_of, primitives.itertuples())
    }


def primitive_rows(primitives: pd.DataFrame, own: Timings, asked: Timings) -> Iterator[Any]:
    """`own` is on the profile's thread count, and `asked` on the one that was asked for."""
    row: Any
    for row in primitives.itertuples():
        call = call_of(row)
        own_ms, asked_ms = (getattr(timings[call], "ms", None) for timings in (own, asked))
        is_covered = own_ms is not None and asked_ms is not None
        yield {
            "name": " ".join(filter(None, (row.kind, row.direction != "undef" and row.direction))),
            "problem": row.problem,
            "phase": row.phase or row.direction,
            "dtype": dtype.name if (dtype := find_dtype(str(row.dtype))) else row.dtype,
            "implementation": row.implementation,
            "calls": row.calls,
            "measured_ms": row.total_ms,
            "projected_ms": row.total_ms if asked_ms is None else row.calls * asked_ms,
            "gain_ms": 0.0 if own_ms is None else row.total_ms - row.calls * own_ms,
            "covered_ms": row.total_ms if is_covered else 0.0,
            "flops": row.flops,
            "bytes": row.bytes,
            "note": _note(call, own[call] if asked_ms is not None else asked[call]),
        }


def _note(call: LibraryCall, timing: PrimitiveTiming | Refusal) -> str | None:
    if isinstance(timing, Refusal) or timing.ms is None:
        return timing.reason
    other = timing.implementation and timing.implementation != call.implementation
    remarks = (other and f"replayed as {timing.implementation}", timing.differs)
    return "; ".join(remark for remark in remarks if remark) or None
