"""What the scheduler knows about one graph at one set of shapes, from timing to the chosen plan."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from dlprof_jupyter.machine.topology import read_topology
from dlprof_jupyter.scheduler import policy
from dlprof_jupyter.scheduler.passes import Pass
from dlprof_jupyter.scheduler.policy import Variant
from dlprof_jupyter.scheduler.pools import Pools
from dlprof_jupyter.scheduler.race import Race, Turn
from dlprof_jupyter.scheduler.report import GraphReport, PassReport, PlanResult
from dlprof_jupyter.torch_compat.autograd import after_backward
from dlprof_jupyter.torch_compat.trees import tensors_in

Call = Callable[..., Any]


class Learner:
    def __init__(self, pools: Pools, requested_pools: int | None) -> None:
        self._pools, self._topology = pools, read_topology()
        self.cores = policy.cores_for(torch.get_num_threads(), requested_pools, self._topology)
        self._requested_pools = requested_pools
        self._passes: dict[str, Pass] = {}
        self._plans: list[Variant | None] = [None]
        self._race: Race | None = None
        self._waited = 0
        self.variant: Variant | None = None
        """The plan of the latest step. Once settled, None stands for Dynamo's own graph."""
        self.is_settled = False
        self._rivals: list[Variant | None] = []
        """The one in force first."""
        self._rematch: Race | None = None
        self._rest, self._rematch_at = policy.FIRST_REMATCH_SECONDS, math.inf

    def run_pass(self, direction: str, module: fx.GraphModule, inputs: list[Any]) -> Any:
        if direction not in self._passes:
            self._passes[direction] = Pass(module, self._pools, self.cores)
        return self._passes[direction].run(self.variant, inputs)

    def step(self, unscheduled: Call, scheduled: Call, inputs: tuple[Any, ...]) -> Any:
        """One of the user's calls while learning. `scheduled` leads to `run_pass`."""
        if self._race is None:
            if not self._knows_the_times():
                return scheduled(*inputs)
            self._plans = [None, *self._promising()]
            self._race = Race(len(self._plans))
        turn = self._race.next_turn()
        if turn is None:
            self.variant, self.is_settled = self._plans[self._race.winner or 0], True
            self._retire_threads()
            if self.variant:
                self._rivals = [self.variant, None]
                self._rematch_at = time.monotonic() + self._rest
            return (scheduled if self.variant else unscheduled)(*inputs)
        self.variant = self._plans[turn.plan]
        return self._timed(turn, unscheduled, scheduled, inputs)

    def is_due(self) -> bool:
        return time.monotonic() >= self._rematch_at

    def rematch_step(
        self,
        unscheduled: Call,
        scheduled: Call,
        inputs: tuple[Any, ...],
        changed: Callable[[], None],
    ) -> Any:
        race = self._rematch = self._rematch or Race(2)
        if turn := race.next_turn():
            self.variant = self._rivals[turn.plan]
            return self._timed(turn, unscheduled, scheduled, inputs)
        self._rest *= policy.REMATCH_SPACING
        self._rematch, self._rematch_at = None, time.monotonic() + self._rest
        self.variant = self._rivals[race.winner or 0]
        if race.winner:
            self._race, self._plans, self._rivals = race, self._rivals, self._rivals[::-1]
            self._retire_threads()
            changed()
        return (scheduled if self.variant else unscheduled)(*inputs)

    def _timed(
        self, turn: Turn, unscheduled: Call, scheduled: Call, inputs: tuple[Any, ...]
    ) -> Any:
        started = time.perf_counter()
        outputs = (scheduled if self.variant else unscheduled)(*inputs)
        turn.forward_ms.append(1e3 * (time.perf_counter() - started))
        _time_backward(outputs, turn)
        return outputs

    def report(self, name: str, note: str) -> GraphReport:
        assert self._race is not None
        plans = [
            PlanResult(str(variant or "Dynamo's own graph"), statistics.median(times), len(times))
            for variant, times in zip(self._plans, self._race.times(), strict=True)
            if times
        ]
        chosen = self.variant
        passes = [
            PassReport(direction, one.operators, one.schedule(chosen) if chosen else None)
            for direction in ("forward", "backward")
            if (one := self._passes.get(direction)) and one.operators is not None
        ]
        if why := next(filter(None, (one.why_in_python for one in self._passes.values())), None):
            note = f"Python issues the operators, which is slower: {note or why}."
        return GraphReport(name, self.cores, self.variant, plans, passes, note)

    def _retire_threads(self) -> None:
        for one in self._passes.values():
            one.executor.retire_threads()

    def _knows_the_times(self) -> bool:
        timed = [one.operators is not None for one in self._passes.values()]
        # The backward graph may run on few steps, or on none.
        self._waited += any(timed)
        return any(timed) and (all(timed) or self._waited > policy.BACKWARD_PATIENCE)

    def _promising(self) -> list[Variant]:
        passes = [one for one in self._passes.values() if one.operators is not None]
        projected: dict[Variant, float] = {}
        layouts = []
        most_pools = min(one.executor.costs.most_pools for one in passes)
        for variant in policy.variants(
            self.cores, self._requested_pools, self._topology, most_pools
        ):
            layout = [one.schedule(variant).stages for one in passes]
            if layout not in layouts:
                layouts.append(layout)
                projected[variant] = sum(one.schedule(variant).total_ms for one in passes)
        ranked = sorted(projected, key=projected.__getitem__)[: policy.MOST_PLANS]
        chosen = [v for v in ranked if projected[v] <= policy.PROMISING * projected[ranked[0]]]
        for variant in chosen:
            for one in passes:
                one.prepare(variant)
        return chosen


def _time_backward(outputs: Any, turn: Turn) -> None:
    """From the first gradient's arrival to the end of the pass, which suits every plan alike."""
    started: list[float] = []

    def ended() -> None:
        turn.backward_ms.append(1e3 * (time.perf_counter() - started.pop()))

    def arrived(_: object) -> None:
        if not started:
            started.append(time.perf_counter())
            after_backward(ended)

    for output in tensors_in(outputs):
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(arrived)
