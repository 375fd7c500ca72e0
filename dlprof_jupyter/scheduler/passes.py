"""One forward or backward graph: learning its operators' times, and running it under a plan."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from dlprof_jupyter.scheduler import policy
from dlprof_jupyter.scheduler.effects import Effects, observe, operator_nodes
from dlprof_jupyter.scheduler.executors import Executor, Run
from dlprof_jupyter.scheduler.native_executor import NativeExecutor
from dlprof_jupyter.scheduler.native_program import Unsupported
from dlprof_jupyter.scheduler.planning import Schedule, TimedOperator, plan
from dlprof_jupyter.scheduler.policy import Variant
from dlprof_jupyter.scheduler.pools import Pools
from dlprof_jupyter.scheduler.python_executor import PythonExecutor


class Pass:
    def __init__(self, module: fx.GraphModule, pools: Pools, cores: int) -> None:
        self._module, self._pools, self._cores = module, pools, cores
        self._effects: list[Effects] | None = None
        self._ladder = policy.thread_ladder(cores)
        self._samples: dict[int, list[list[float]]] = defaultdict(list)
        self._counts_left: list[int] = []
        self._schedules: dict[Variant, Schedule] = {}
        self._runs: dict[Variant, Run] = {}
        self._numbers: list[Any] = []
        self.executor: Executor = PythonExecutor(module, pools)
        self.why_in_python = ""
        self.operators: list[TimedOperator] | None = None
        """None until their times are known."""

    def run(self, variant: Variant | None, inputs: list[Any]) -> Any:
        if self.operators is None:
            return self._learn(inputs)
        variant = variant or Variant(1, self._cores, True)
        return (self._runs.get(variant) or self.prepare(variant))(inputs)

    def schedule(self, variant: Variant) -> Schedule:
        assert self.operators is not None
        if variant not in self._schedules:
            costs = self.executor.costs
            self._schedules[variant] = plan(self.operators, variant, self._cores, costs)
        return self._schedules[variant]

    def prepare(self, variant: Variant) -> Run:
        assert self.operators is not None
        run = self.executor.prepared(self.operators, self.schedule(variant), variant)
        self._runs[variant] = run
        return run

    def _learn(self, inputs: list[Any]) -> Any:
        numbers = [Tensor if isinstance(one, Tensor) else one for one in inputs]
        if self._effects is None:
            result, effects = observe(self._module, inputs)
            try:
                self.executor = NativeExecutor(self._module, numbers, effects)
            except Unsupported as reason:
                self.why_in_python = str(reason)
            # The two ends are always timed, and the climb goes on from the lower.
            self._counts_left = sorted({1, self._cores}) * policy.SAMPLES_PER_COUNT
            self._effects, self._numbers = effects, numbers
            return result
        if numbers != self._numbers:
            return self._module.forward(*inputs)
        count, before = self._counts_left[-1], torch.get_num_threads()
        try:
            self._pools.openmp.use_threads(count)
            result, times = self.executor.timed(inputs)
        finally:
            self._pools.openmp.use_threads(before)
        self._samples[self._counts_left.pop()].append(times)
        if not self._counts_left:
            self._climb_or_finish(self._effects)
        return result

    def _climb_or_finish(self, effects: list[Effects]) -> None:
        # The least of each: stalls and making oneDNN's primitives only add, and one slow sample
        # taken for the truth would unbalance the plan for good.
        times = {
            count: [min(one) for one in zip(*samples, strict=True)]
            for count, samples in sorted(self._samples.items())
        }
        untried = [count for count in self._ladder if count not in times]
        climbed = [times[count] for count in times if untried and count < untried[0]]
        if untried and (len(climbed) < 2 or _still_gains(*climbed[-2:])):
            self._counts_left = untried[:1] * policy.SAMPLES_PER_COUNT
            return
        nodes = operator_nodes(self._module)
        self.operators = [
            TimedOperator(
                _kind(node),
                effect.after,
                {count: column[place] for count, column in times.items()},
                effect.alone,
                effect.shapes,
            )
            for place, (node, effect) in enumerate(zip(nodes, effects, strict=True))
        ]
        self._samples.clear()


def _still_gains(fewer: list[float], more: list[float]) -> bool:
    saved = sum(max(0, a - b) for a, b in zip(fewer, more, strict=True))
    return saved > policy.CLIMB_GAIN * sum(fewer)


def _kind(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]
