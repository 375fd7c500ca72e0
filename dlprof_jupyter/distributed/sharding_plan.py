"""What `plan_sharding` gives."""

from dataclasses import dataclass, replace

import pandas as pd

from dlprof_jupyter.analysis.lookups import reuse_factors
from dlprof_jupyter.base.checks import positive, whole
from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.distributed.placements import Placer
from dlprof_jupyter.distributed.table_costs import Table
from dlprof_jupyter.machine.memory import free_bytes
from dlprof_jupyter.reports import Shown


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ShardingPlan(Shown):
    """The placement with the shortest projected step of lookups, exchanges and updates."""

    _view = "scale.sharding"

    name: str
    placement: tuple[int, ...]
    """The rank of each table."""
    step_ms: float
    table: pd.DataFrame
    """Every candidate."""
    notes: list[str]
    _ranks: int
    _tables: list[Table]

    @property
    def reuse_factors(self) -> pd.DataFrame:
        """For each table, the share of its rows looked up once, twice, up to 4 times, and so on."""
        return pd.DataFrame([reuse_factors(table.indices) for table in self._tables])

    def measure(self, *, rounds: int = 7, timeout: float = 300) -> "ShardingPlan":
        """Run the candidates that fit on real ranks. Gives the plan with `measured_ms` filled."""
        from dlprof_jupyter.base.progress import announce
        from dlprof_jupyter.distributed.job import run_on_ranks
        from dlprof_jupyter.distributed.lookups_on_ranks import time_placements
        from dlprof_jupyter.distributed.network import cpus_for

        rounds, timeout = whole("rounds", rounds), positive("timeout", timeout)
        cpus, size = cpus_for(self._ranks), sum(table.bytes for table in self._tables)
        room = 0.7 * free_bytes()
        if size > room:
            raise DlprofError(
                f"The tables take {size / 1e9:.1f} GB, more than this machine has free."
            )
        announce(f"Timing the placements on {self._ranks} ranks under torchrun.")
        fitting = self.table["placement"][self.table["fits"]]
        arguments = self._tables, list(fitting), rounds, size * self._ranks < room
        times = run_on_ranks(time_placements, arguments, cpus, timeout)[0]
        return replace(self, table=self.table.assign(measured_ms=pd.Series(times, fitting.index)))


def best_plan(placer: Placer, tables: list[Table], ranks: int, notes: list[str]) -> ShardingPlan:
    rows = [
        {
            "name": name,
            "projected_ms": placer.step_ms(placement),
            "measured_ms": float("nan"),
            "most_bytes": int(placer.bytes_by_rank(placement).max()),
            "fits": not placer.excess(placement),
            "placement": placement,
        }
        for name, placement in placer.candidates().items()
    ]
    rows.sort(key=lambda row: (not row["fits"], row["projected_ms"]))
    table = pd.DataFrame(rows)
    if not table["fits"].any():
        raise DlprofError(
            f"No placement was found within memory: the fullest rank needs at least "
            f"{table['most_bytes'].min():,} bytes. Raise memory or ranks."
        )
    best = table.iloc[0]
    return ShardingPlan(
        name=best["name"],
        placement=best["placement"],
        step_ms=float(best["projected_ms"]),
        table=table,
        notes=notes,
        _ranks=ranks,
        _tables=tables,
    )
