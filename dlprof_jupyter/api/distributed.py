"""`dl.scale` and `dl.plan_sharding`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from dlprof_jupyter.api.profile import Profile
from dlprof_jupyter.api.result import Result, returning
from dlprof_jupyter.distributed import network, scaling, sharding
from dlprof_jupyter.distributed.results import ScalingData
from dlprof_jupyter.distributed.sharding_plan import ShardingPlanData
from dlprof_jupyter.distributed.training_time import TrainingTimeData
from dlprof_jupyter.simulation.collectives import Network
from dlprof_jupyter.views import scale as views


class TrainingTime(Result, TrainingTimeData):
    """Projected. `table` has the best local batch for each count of ranks."""

    _summary = views.training_time


class Scaling(Result, ScalingData):
    """Ranks against threads. `ranks` and `threads` are those of the highest throughput."""

    profile: Profile | None

    def measure_network(self, ranks: int = 2, *, budget: float = 20) -> Network:
        """Time collectives on this machine over message sizes, for `dl.simulate(network=...)`."""
        return network.measure_network(ranks, budget)

    def time_to_train(
        self,
        points: Mapping[int, float] | Iterable[tuple[int, float]] | None = None,
        *,
        samples: int | None = None,
        most_ranks: int = 64,
    ) -> TrainingTime:
        """From (global batch, epochs to converge) points and the size of the training set."""
        return TrainingTime._from(self._time_to_train(points, samples, most_ranks))

    @classmethod
    def _from(cls, data: Any) -> Self:
        return super()._from(replace(data, profile=data.profile and Profile._from(data.profile)))

    _summary, _view = views.summary, views.scale


class ShardingPlan(Result, ShardingPlanData):
    """The placement with the shortest projected step of lookups, exchanges and updates."""

    def measure(self, *, rounds: int = 7, timeout: float = 300) -> Self:
        """Run the candidates that fit on real ranks. Gives the plan with `measured_ms` filled."""
        return replace(self, table=sharding.measured_table(self, rounds, timeout))

    _summary = views.sharding


scale = returning(Scaling, scaling.scale)
plan_sharding = returning(ShardingPlan, sharding.plan_sharding)
