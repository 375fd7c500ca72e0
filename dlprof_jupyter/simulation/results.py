"""What `simulate` gives."""

from dataclasses import dataclass

import pandas as pd

from dlprof_jupyter.base.report_store import Reports
from dlprof_jupyter.simulation.collectives import Network


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SimulationData:
    """One simulated step of a steady run."""

    name: str
    step: int
    on_gpu: bool
    step_ms: float
    active_ms: float
    """The time in which the device, or on a CPU an operator, computes; on the busiest rank."""
    idle: pd.DataFrame
    """The rest of that rank's step: `cause` and `total_ms`."""
    critical_path: pd.DataFrame
    timeline: pd.DataFrame
    by_rank: pd.DataFrame
    """Measured: each rank's compute, and its exposed and hidden communication."""
    measured_ms: float
    """The step as it really ran, without any what-if."""
    unchanged_ms: float
    """The simulated step without any what-if."""
    kernel_sum_ms: float
    overheads: dict[str, float]
    network: Network | None
    speedup: float
    """From the what-ifs. Where the host ran ahead, it counts the work that was left queued."""
    includes_recording: bool
    """Whether host overhead sets much of the pace, and holds recording's unknown cost."""
    changes: list[str]
    notes: list[str]


simulations = Reports[SimulationData]("simulation")
