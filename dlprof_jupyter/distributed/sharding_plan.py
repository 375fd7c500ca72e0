"""What `plan_sharding` gives."""

from dataclasses import dataclass

import pandas as pd

from dlprof_jupyter.analysis.lookups import reuse_factors
from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.distributed.placements import Placer
from dlprof_jupyter.distributed.table_costs import EmbeddingTable


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ShardingPlanData:
    """The placement with the shortest projected step of lookups, exchanges and updates."""

    name: str
    placement: tuple[int, ...]
    """The rank of each table."""
    step_ms: float
    table: pd.DataFrame
    """Every candidate."""
    notes: list[str]
    ranks: int
    embeddings: list[EmbeddingTable]

    @property
    def reuse_factors(self) -> pd.DataFrame:
        """For each table, the share of its rows looked up once, twice, up to 4 times, and so on."""
        return pd.DataFrame([reuse_factors(table.indices) for table in self.embeddings])


def best_plan(
    placer: Placer, tables: list[EmbeddingTable], ranks: int, notes: list[str]
) -> ShardingPlanData:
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
    return ShardingPlanData(
        name=best["name"],
        placement=best["placement"],
        step_ms=float(best["projected_ms"]),
        table=table,
        notes=notes,
        ranks=ranks,
        embeddings=tables,
    )
