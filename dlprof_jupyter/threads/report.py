"""What a thread search found, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from dlprof_jupyter.base.report_store import Reports
from dlprof_jupyter.threads.guideline import Recommendation
from dlprof_jupyter.trials.timing import Speedup

OBJECTIVES = {
    "time": "Time per step",
    "p50": "Median latency",
    "p99": "99th-percentile latency",
    "throughput": "Time per step, over all replicas",
}
"""What each one minimises."""


class TimedSetting(NamedTuple):
    intra: int
    inter: int | None
    replicas: int
    ms: float
    low_ms: float
    high_ms: float
    blocks: int


@dataclass(frozen=True)
class ProcessOption:
    """Something that only a new process can take."""

    name: str
    group: str
    """Options of one group exclude each other."""
    environment: dict[str, str] = field(default_factory=dict)
    torch_inter: int | None = None


@dataclass(frozen=True)
class ProcessFindings:
    screened: list[tuple[str, float]] = field(default_factory=list)
    """Each option's name and speed-up in a few rounds. NaN if it could not be tried."""
    best: ProcessOption | None = None
    speedup: Speedup | None = None
    """Of `best`, in new processes."""
    code: list[tuple[str, str]] = field(default_factory=list)
    """Where to paste it, and what."""


@dataclass(frozen=True)
class TuningReport:
    width: float
    recommendations: list[Recommendation]
    objective: str = "time"
    trials: list[TimedSetting] = field(default_factory=list)
    """Empty when only the guideline was asked for."""
    current: TimedSetting | None = None
    challenger: TimedSetting | None = None
    speedup: Speedup | None = None
    """The challenger against the current setting, from measurements that did not pick it."""
    process: ProcessFindings = field(default_factory=ProcessFindings)
    notes: list[str] = field(default_factory=list)

    @property
    def winner(self) -> TimedSetting | None:
        return self.challenger if self.speedup and self.speedup.wins else None


tunings = Reports[TuningReport]("tuning")
