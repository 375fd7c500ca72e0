"""The worker's side of a search: it keeps a copy of the step, and times blocks of it."""

import os
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch

from dlprof_jupyter.threads import openmp
from dlprof_jupyter.threads import settings as threads
from dlprof_jupyter.threads.graph_width import width_of
from dlprof_jupyter.threads.report import Setting
from dlprof_jupyter.trials.copying import Snapshot
from dlprof_jupyter.trials.serving import kept
from dlprof_jupyter.trials.timing import step_times

_BACKEND = "dlprof_jupyter.scheduler.backend"
_MOST_LEARNING_STEPS = 1000
_LONG_STEP_MS = 1000


class StepFacts(NamedTuple):
    width: float
    scheduled: bool
    forks: bool
    """Whether it may use torch's inter-op pool."""


def load(snapshot: Snapshot, setting: Setting, torch_inter: int) -> None:
    if torch_inter != torch.get_num_interop_threads():
        torch.set_num_interop_threads(torch_inter)
    (kept["step"],) = snapshot.restore()
    threads.requested.pools = setting.inter
    # The first steps create primitives and optimizer state, and grow the heap.
    kept.update(setting=None, warmed=set(), step_ms=min(step_times(kept["step"], 0.2, fewest=2)))
    if "torch._dynamo" in sys.modules:
        # Dynamo compiles again for each thread count, and would give up after eight.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    _rest()


def warm_step_ms() -> float:
    return float(kept["step_ms"])


def facts() -> StepFacts:
    try:
        # Refused once the pool has started, or has been sized.
        torch.set_num_interop_threads(torch.get_num_interop_threads())
        forks = False
    except RuntimeError:
        forks = True
    scheduled = _BACKEND in sys.modules and sys.modules[_BACKEND].has_run()
    return StepFacts(width_of(kept["step"]), scheduled, forks)


def prepare(setting: Setting, cpus: list[int] | None, seconds: float) -> bool:
    """False if the scheduler could not finish learning in that time."""
    step, ends = kept["step"], time.monotonic() + seconds
    if cpus is not None:
        for thread in psutil.Process().threads():
            with suppress(OSError, AttributeError):
                os.sched_setaffinity(thread.id, cpus)
    if setting != kept["setting"]:
        threads.apply_threads(setting.intra)
        threads.requested.pools, kept["setting"] = setting.inter, setting
        # A change of count empties oneDNN's caches, which only a long step does not notice.
        if setting not in kept["warmed"] or kept["step_ms"] < _LONG_STEP_MS:
            step()
        kept["warmed"].add(setting)
    for _ in range(_MOST_LEARNING_STEPS):
        if _BACKEND not in sys.modules or not sys.modules[_BACKEND].is_learning():
            break
        step()
        if time.monotonic() > ends:
            return False
    return True


def block(seconds: float, is_shared: bool) -> list[float]:
    """Step times. With `is_shared`, another process is timed next and needs the cores."""
    times = step_times(kept["step"], seconds)
    kept["step_ms"] = min(times)
    if is_shared:
        _rest()
    return times[len(times) // 5 :]


def has_loaded(libraries: list[str]) -> bool:
    """The loader ignores a preload that it cannot use."""
    mapped = {os.path.realpath(one.path) for one in psutil.Process().memory_maps()}
    return all(os.path.realpath(library) in mapped for library in libraries)


def _rest() -> None:
    if runtime := openmp.runtime():
        runtime.rest()
