"""Thread counts for torch, OpenMP and BLAS."""

import os
import warnings
from dataclasses import dataclass, field
from typing import Any

import threadpoolctl
import torch

from dlprof_jupyter.base.errors import DlprofWarning
from dlprof_jupyter.machine.cores import count_cores
from dlprof_jupyter.machine.thread_counts import checked_count

_BLAS_NAMES = {"openblas": "OpenBLAS", "mkl": "MKL", "blis": "BLIS"}

INTER_OP_REMINDER = (
    "Eager PyTorch does not use inter-op threads. To run branches side by side, use "
    'torch.compile(model, backend="dlprof").'
)


@dataclass(frozen=True)
class ThreadSettings:
    """What is in force, read back from the libraries."""

    intra: int
    inter: int
    """The size of torch's own inter-op pool, which only forked TorchScript uses."""
    pools: dict[str, int]
    """Threads of each OpenMP and BLAS library that is loaded."""
    usable_cores: int
    warnings: list[str] = field(default_factory=list)
    scheduler_pools: int | None = None
    """The pools of the `dlprof` backend. None lets it choose."""


@dataclass
class _Requested:
    pools: int | None = None


requested = _Requested()
"""The scheduler looks here on every call."""


@dataclass
class _SchedulerActivity:
    has_run: bool = False
    """Whether this process has called any graph that can be scheduled."""
    _was_learning: bool = False
    _learnt_since: bool | None = None

    def note_call(self, learnt: bool) -> None:
        self._learnt_since = learnt or bool(self._learnt_since)

    def is_learning(self) -> bool:
        """Whether any graph in use is still learning. Run a step, and again while this holds.

        In use means called since the previous question, as a graph that Dynamo has replaced never
        finishes. With no call in between, the answer stays the same.
        """
        if self._learnt_since is not None:
            self._was_learning, self._learnt_since = self._learnt_since, None
        return self._was_learning


scheduler_activity = _SchedulerActivity()
"""The scheduler tells here what it does, so that asking imports no compiler."""


@dataclass
class _Originals:
    intra: int | None = None
    inter: int | None = None
    pools: dict[str, int] = field(default_factory=dict)


_originals = _Originals()


def set_threads(intra: int | None = None, inter: int | None = None) -> ThreadSettings:
    """Set the threads within one operator, and how many operators may run side by side.

    `inter` sets the scheduler's pools at once, and torch's own inter-op pool if torch allows.
    None leaves a value alone. Returns what is really in force. Like `torch.set_num_threads`, it
    applies to the calling thread and to threads started later.
    """
    settings = apply_threads(intra, inter)
    if intra is not None or inter is not None:
        for message in settings.warnings:
            warnings.warn(message, DlprofWarning, stacklevel=2)
    return settings


def apply_threads(intra: Any = None, inter: Any = None) -> ThreadSettings:
    """`set_threads` for callers that show the warnings themselves."""
    intra, inter = checked_count("intra", intra), checked_count("inter", inter)
    if intra is not None:
        # This also makes torch initialise the thread now, rather than over our setting later.
        before = torch.get_num_threads()
        _originals.intra = _originals.intra or before
        for pool in _pools():
            _originals.pools.setdefault(pool.filepath, pool.num_threads)
            pool.set_num_threads(intra)
        torch.set_num_threads(intra)
    requested.pools = inter or requested.pools
    return _in_force(_resize_inter_op_pool(inter))


def reset_threads(intra: int | None = None) -> ThreadSettings:
    """Put back what was in force before the first change, or that many threads."""
    if _originals.intra is not None:
        for pool in _pools():
            if pool.filepath in _originals.pools:
                pool.set_num_threads(_originals.pools[pool.filepath])
    if intra := intra or _originals.intra:
        torch.set_num_threads(intra)
    _originals.intra, _originals.pools, requested.pools = None, {}, None
    return _in_force(_resize_inter_op_pool(_originals.inter))


def _pools() -> list[Any]:
    return list(threadpoolctl.ThreadpoolController().lib_controllers)


def _resize_inter_op_pool(wanted: int | None) -> list[str]:
    current = torch.get_num_interop_threads()
    # Setting it, even to its present size, would use up the one change that torch allows.
    if wanted is None or wanted == current:
        return []
    try:
        torch.set_num_interop_threads(wanted)
    except RuntimeError:
        return [
            f"Torch's own inter-op threads stay at {current}: PyTorch fixes that pool once per "
            "process. Only forked TorchScript uses it; the scheduler's pools have changed."
        ]
    _originals.inter = current
    return []


def _in_force(refusals: list[str]) -> ThreadSettings:
    cores = count_cores()
    intra, inter = torch.get_num_threads(), torch.get_num_interop_threads()
    asked = requested.pools or (inter if _originals.inter else 0)
    messages = [
        f"{count} {kind} threads exceed {cores.limit}. Threads that share a core slow each other."
        for kind, count in (("intra-op", intra), ("inter-op", asked))
        if count > cores.usable
    ]
    pools: dict[str, int] = {}
    for pool in _pools():
        label = (
            "OpenMP" if pool.user_api == "openmp" else _BLAS_NAMES.get(pool.internal_api, "BLAS")
        )
        if pools.get(label, pool.num_threads) != pool.num_threads:
            label = f"{label} {os.path.basename(pool.filepath)}"
        pools[label] = pool.num_threads
    return ThreadSettings(
        intra,
        inter,
        dict(sorted(pools.items())),
        cores.usable,
        messages + refusals,
        requested.pools,
    )
