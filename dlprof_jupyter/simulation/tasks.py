"""A step as a graph of tasks, each listed after those it waits for. It holds no timestamps."""

from dataclasses import dataclass
from math import nan
from typing import Literal, NamedTuple

Kind = Literal["overhead", "work", "kernel", "copy", "collective"]
"""`work` is an operator on the CPU. It and `overhead` run on a thread, the others on a stream."""

HOST, GLOO_LANE = "host", "gloo"
ON_HOST, COMPUTING = ("overhead", "work"), ("kernel", "work")
ORIGIN = -1
"""The key of time zero, for what was already under way when the replay begins."""
KERNEL_GAP_MS = 0.001
ALL_REDUCE, ALL_GATHER, ALL_TO_ALL = "all_reduce", "all_gather", "all_to_all"
SPARSE_ALL_REDUCE = "sparse_all_reduce"
ACCUMULATE = "torch::autograd::AccumulateGrad"


class Operator(NamedTuple):
    name: str
    shapes: str = ""
    flops: float = nan
    bytes: float = nan


@dataclass(slots=True)
class Task:
    kind: Kind
    name: str
    """For an overhead, T1 to T5; for a collective, its kind."""
    ms: float = 0.0
    lane: str = HOST
    """A thread or a stream, which runs its tasks in order."""
    key: int | None = None
    after: tuple[tuple[int, float], ...] = ()
    """The keys of other tasks that it waits for, each with the delay from that one's end."""
    gap: float = 0.0
    """The delay from its lane's last task; if negative, the share of that task that it overlaps."""
    meets: bool = False
    """Whether it is a collective that starts when every rank is ready."""
    path: tuple[str, ...] = ()
    """The operators around the task, outermost first."""
    top: int = -1
    """Counts the outermost operators of the step."""
    phase: str = "other"
    operator: Operator | None = None
    call: int = -1
    """Shared by the kernels of one call of `operator`."""
    message_bytes: float = nan
    host_share: float = 0.0
    """How much of a collective's time is taken from the cores that compute."""
    resumed: bool = False
    """Whether it is the part of an operator that follows an inner one."""
    nested: int = 0
    """How many operators, labels and modules begin during an overhead."""


Program = list[Task]
Run = list[Program]
"""One rank: what was under way, the steps that lead up, and last the step that is simulated."""


def collective_kind(name: str) -> str | None:
    """From the name of an NCCL or RCCL kernel, or of gloo's label."""
    plain = name.lower().replace("_", "").removeprefix("void ")
    if not plain.startswith(("nccl", "rccl", "gloo:")):
        return None
    for word, kind in (
        ("sparseallreduce", SPARSE_ALL_REDUCE),
        ("allreduce", ALL_REDUCE),
        ("allgather", ALL_GATHER),
        ("reducescatter", "reduce_scatter"),
        ("alltoall", ALL_TO_ALL),
        ("sendrecv", ALL_TO_ALL),
        ("broadcast", "broadcast"),
        ("barrier", "barrier"),
    ):
        if word in plain:
            return kind
    return "other"
