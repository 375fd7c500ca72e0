"""What the scheduler learned and chose, as plain data for the panel."""

from dataclasses import dataclass, field

from dlprof_jupyter.base.report_store import Reports
from dlprof_jupyter.scheduler.planning import Schedule, TimedOperator
from dlprof_jupyter.scheduler.policy import Variant


@dataclass(frozen=True)
class PlanResult:
    name: str
    ms: float
    """The median time in the graph, forward and backward, while the plans took turns."""
    rounds: int


@dataclass(frozen=True)
class PassReport:
    direction: str
    operators: list[TimedOperator]
    schedule: Schedule | None


@dataclass(frozen=True)
class GraphReport:
    name: str
    cores: int
    chosen: Variant | None = None
    """None stands for Dynamo's own graph."""
    plans: list[PlanResult] = field(default_factory=list)
    """Dynamo's own graph comes first."""
    passes: list[PassReport] = field(default_factory=list)
    note: str = ""


schedules = Reports[list[GraphReport]]("schedule")
