"""Pools and threads from a graph's width and the machine, beside the usual recommendations."""

import math
from typing import NamedTuple

from dlprof_jupyter.machine.topology import Topology


class Recommendation(NamedTuple):
    source: str
    pools: int
    threads: int
    """Of each pool."""


def recommendations(width: float, topology: Topology) -> list[Recommendation]:
    """The guideline of Wang et al. (2021) comes first."""
    pools = max(1, min(math.floor(width), topology.fast_cores))
    # The other three count physical cores, and know nothing of a quota.
    whole = Topology(topology.cores)
    return [
        Recommendation("Width guideline", pools, topology.fast_cores // pools),
        Recommendation("PyTorch's default", whole.usable, whole.usable),
        Recommendation("Intel's guide", whole.sockets, whole.cores_per_socket),
        Recommendation("TensorFlow's guide", whole.sockets, whole.usable),
    ]
