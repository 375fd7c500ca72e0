"""Runs any graph, but each operator is issued under Python's lock."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import fx

from dlprof_jupyter.scheduler import policy
from dlprof_jupyter.scheduler.codegen import generate
from dlprof_jupyter.scheduler.executors import Run
from dlprof_jupyter.scheduler.planning import Schedule, TimedOperator
from dlprof_jupyter.scheduler.policy import Variant
from dlprof_jupyter.scheduler.pools import Pools


class PythonExecutor:
    def __init__(self, module: fx.GraphModule, pools: Pools) -> None:
        self._module, self._pools = module, pools
        self.costs = policy.IN_PYTHON

    def timed(self, inputs: list[Any]) -> tuple[Any, list[float]]:
        timer = _TimingInterpreter(self._module)
        return timer.boxed_run(inputs), timer.times

    def prepared(
        self, operators: Sequence[TimedOperator], schedule: Schedule, variant: Variant
    ) -> Run:
        code = generate(self._module, operators, schedule, self._pools.openmp.use_threads)
        return partial(self._pools.run, code, variant)

    def retire_threads(self) -> None:
        self._pools.retire_workers()


class _TimingInterpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.times: list[float] = []

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        started = time.perf_counter()
        result = target(*args, **kwargs)
        self.times.append(1e3 * (time.perf_counter() - started))
        return result

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call_function(getattr(args[0], target), args[1:], kwargs)
