"""Keeps every other user of torch's profiler off it while a recording runs.

There is one profiler in a process. Starting it twice, or starting it unprepared, is a segfault.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd import profiler, profiler_legacy
from torch.profiler import ProfilerAction
from torch.profiler.profiler import _KinetoProfile

from dlprof_jupyter.base.errors import DlprofError

_C: Any = torch._C

# Refused before they change anything, so that the object can be used afterwards.
_STARTS = (
    (torch.profiler.profile, "start"),
    (_KinetoProfile, "prepare_trace"),
    (_KinetoProfile, "start_trace"),
    (profiler.profile, "__enter__"),
    (profiler.emit_itt, "__enter__"),
    (profiler.emit_nvtx, "__enter__"),
    (profiler_legacy.profile, "__enter__"),
)
# Lightning, for one, calls these itself to end whatever profiler it finds running.
_SWITCHES = (
    "_prepare_profiler",
    "_enable_profiler",
    "_enable_profiler_legacy",
    "_disable_profiler",
    "_disable_profiler_legacy",
    "_toggle_collection_dynamic",
)


def profiler_is_running() -> bool:
    return bool(profiler._is_profiler_enabled or _C._autograd._profiler_enabled())


@contextmanager
def other_profilers_refused() -> Iterator[None]:
    if profiler_is_running():
        raise DlprofError(
            "torch.profiler is running, and two profilers at once can crash the process. "
            "Stop it before using %%dlprof or dl.record()."
        )
    _cancel_warm_ups()
    is_on = True

    def guard(owner: Any, name: str, check: Callable[..., None]) -> None:
        original = getattr(owner, name)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            # A profiler keeps its bound methods, and so may call this after the recording.
            if is_on:
                check(*args)
            return original(*args, **kwargs)

        setattr(owner, name, guarded)
        undo.callback(setattr, owner, name, original)

    with ExitStack() as undo:
        for owner, name in _STARTS:
            guard(owner, name, _refuse_if_enabled)
        guard(torch.profiler.profile, "_transit_action", _refuse_scheduled_action)
        for module in (torch.autograd, profiler, profiler_legacy):
            for name in vars(module).keys() & _SWITCHES:
                guard(module, name, _refuse)
        try:
            yield
        finally:
            is_on = False


def _refuse(*_: Any) -> None:
    raise DlprofError(
        "torch.profiler cannot run inside %%dlprof or dl.record(): two profilers at "
        "once can crash the process. Use one or the other."
    )


def _refuse_if_enabled(other: Any) -> None:
    if getattr(other, "enabled", True):
        _refuse()


def _refuse_scheduled_action(other: Any, before: Any, after: Any) -> None:
    """For a profiler that was started earlier, and has been waiting for its turn."""
    if other.action_map.get((before, after)):
        # Its step() has already noted the state that it will now not reach.
        other.current_action = ProfilerAction.NONE
        _refuse()


def _cancel_warm_ups() -> None:
    """A profiler that warms up shows no sign of it, and ours undoes what it has prepared.

    Sent back to waiting, it prepares again at its next step.
    """
    kinds = [torch.profiler.profile]
    for kind in kinds:
        kinds += kind.__subclasses__()
    for other in gc.get_referrers(*kinds):
        if type(other) in kinds and vars(other).get("current_action") == ProfilerAction.WARMUP:
            other.current_action = ProfilerAction.NONE
