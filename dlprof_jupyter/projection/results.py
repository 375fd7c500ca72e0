"""What `Profile.project` and `dl.predict` give. Times are milliseconds."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd

from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.profiles.tables import FLAG, NUMBER, TEXT
from dlprof_jupyter.projection.roofline import Ceilings

SLOWER_REPLAYS = "most replays were slower than the run"
_MOST = 0.5
_REPLAYED = {
    **dict.fromkeys(("calls", "measured_ms", "projected_ms", "gain_ms"), NUMBER),
    **dict.fromkeys(("efficiency", "coverage", "flops", "bytes", "floor_ms"), NUMBER),
    **dict.fromkeys(("bound", "note"), TEXT),
}
COLUMNS = {
    "operators": {**dict.fromkeys(("name", "shapes", "phase", "dtype"), TEXT), **_REPLAYED},
    "primitives": {
        **dict.fromkeys(("name", "problem", "phase", "dtype", "implementation"), TEXT),
        **_REPLAYED,
    },
    "fusions": {
        **dict.fromkeys(("kind", "operators", "module", "shape"), TEXT),
        **dict.fromkeys(("calls", "measured_ms", "saving_ms", "bytes_saved", "ceiling"), NUMBER),
        **dict.fromkeys(("training_bytes_saved", "training_ceiling"), NUMBER),
        "worthwhile": FLAG,
        "reason": TEXT,
    },
    "prediction": {
        **dict.fromkeys(("name", "shapes", "basis"), TEXT),
        **dict.fromkeys(("calls", "kernel_ms", "cold_ms", "total_ms"), NUMBER),
    },
}


def table_of(kind: str, rows: Iterable[Mapping[str, Any]] = ()) -> pd.DataFrame:
    listed = list(rows)
    return pd.DataFrame(
        {
            column: pd.Series([row.get(column) for row in listed], dtype=dtype)
            for column, dtype in COLUMNS[kind].items()
        }
    )


def efficiency_of(rows: pd.DataFrame) -> tuple[float, str]:
    """It is known if most of the time has a replay to be set against. If not, NaN and why."""
    measured = rows["measured_ms"]
    covered = measured * rows["coverage"]
    if not covered.sum() > _MOST * measured.sum():
        return math.nan, "too little was replayed"
    if not covered[rows["efficiency"].notna()].sum() > _MOST * measured.sum():
        return math.nan, SLOWER_REPLAYS
    return float(1 - rows["gain_ms"].sum() / measured.sum()), ""


@dataclass(eq=False, repr=False, kw_only=True)
class ProjectionData:
    """The best case: each operator alone, with warm caches and no page faults."""

    threads: int
    table: pd.DataFrame
    """Operators, or for a bare log its library calls, with the most time to be won first."""
    primitives: pd.DataFrame = field(default_factory=partial(table_of, "primitives"))
    fusions: pd.DataFrame = field(default_factory=partial(table_of, "fusions"))
    ceilings: Ceilings | None = None
    step_ms: float = math.nan
    """The predicted time of a real step on `threads`, or of the whole cell if it has no steps."""
    step_curve: dict[int, float] = field(default_factory=dict)
    """`step_ms` at each thread count that has been replayed."""
    notes: list[str] = field(default_factory=list)

    @property
    def measured_ms(self) -> float:
        return float(self.table["measured_ms"].sum())

    @property
    def projected_ms(self) -> float:
        """What could not be replayed counts at its measured time."""
        return float(self.table["projected_ms"].sum())

    @property
    def efficiency(self) -> float:
        """Replayed over measured time, both on the threads that the profile was taken with."""
        return efficiency_of(self.table)[0]

    @property
    def coverage(self) -> float:
        return self._share((self.table["coverage"] * self.table["measured_ms"]).sum())

    def _share(self, ms: float) -> float:
        return float(ms / self.measured_ms) if self.measured_ms > 0 else math.nan


@dataclass(eq=False, repr=False, kw_only=True)
class ProfileWithProjection(ProfileData):
    projection: ProjectionData | None = None
    """The latest. It belongs to this machine, so it is not saved."""


@dataclass(eq=False, repr=False, kw_only=True)
class PredictionData:
    """The time of one warmed-up step that was not run."""

    threads: int
    parts: dict[str, float]
    """`kernels`, `cold caches`, `page faults` and `Python and dispatch`: they add up."""
    _margin: float
    """Half the width of the interval, as a share of `step_ms`."""
    peak_bytes: int
    """Tensors at the step's peak, with the model, the optimizer's state and the inputs."""
    table: pd.DataFrame
    depends_on_data: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def step_ms(self) -> float:
        return sum(self.parts.values())

    @property
    def interval_ms(self) -> tuple[float, float]:
        return self.step_ms / (1 + self._margin), self.step_ms * (1 + self._margin)
