"""What recording one event, and logging one library call, costs on this machine."""

import functools
import time
from typing import NamedTuple

import torch

from dlprof_jupyter.capture.library_log import LibraryLog
from dlprof_jupyter.torch_compat.profiler_session import ProfilerSession

_ROUNDS, _CALLS = 8, 40


class Overhead(NamedTuple):
    event_ns: float
    line_ns: float


@functools.cache
def measure_overhead() -> Overhead:
    """Also gets the profiler's slow first start out of the way."""
    square = torch.ones(8, 8, dtype=torch.float32, device="cpu")

    def round_ns() -> int:
        started = time.perf_counter_ns()
        for _ in range(_CALLS):
            square.mm(square).add(square).t()
        return time.perf_counter_ns() - started

    def fastest_ns() -> int:
        return min(round_ns() for _ in range(_ROUNDS))

    log = LibraryLog()
    with log.mkl_silenced():
        plain = fastest_ns()
    log.start()
    try:
        logged = fastest_ns()
    finally:
        log.stop()
    session = ProfilerSession(memory=False)
    try:
        with log.mkl_silenced():
            recorded = fastest_ns()
    finally:
        events = len(session.stop().events()) / _ROUNDS
    return Overhead(max(0, recorded - plain) / events, max(0, logged - plain) / _CALLS)
