"""A step as a list of tasks in the order that the host issued them. It holds no timestamps."""

from dataclasses import dataclass
from math import nan
from typing import Literal, NamedTuple

Kind = Literal["overhead", "work", "kernel", "copy", "collective", "wait", "sync"]
"""`work` is an operator on the CPU. `wait` holds back a stream, and `sync` holds back the host."""

HOST, EVERY_LANE = "host", "*"
ALL_REDUCE, ALL_GATHER, ALL_TO_ALL = "all_reduce", "all_gather", "all_to_all"
SPARSE_ALL_REDUCE = "sparse_all_reduce"
ACCUMULATE = "torch::autograd::AccumulateGrad"


class Operator(NamedTuple):
    name: str
    shapes: str = ""
    flops: float = nan
    bytes: float = nan


@dataclass(frozen=True, slots=True)
class Task:
    kind: Kind
    name: str
    """For an overhead, T1 to T5; for a collective, its kind."""
    ms: float = 0.0
    lane: str = HOST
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
    context: str = ""
    """What tells an overhead from others of its operator."""
    nested: int = 0
    """How many operators, labels and modules begin during an overhead."""


Program = list[Task]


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
