"""What runs one graph for the planner: first to time its operators, then under plans."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from dlprof_jupyter.scheduler.planning import Schedule, TimedOperator
from dlprof_jupyter.scheduler.policy import Costs, Variant

Run = Callable[[list[Any]], Any]
"""Empties the list of inputs, so that each can be freed after its last use."""


class Executor(Protocol):
    costs: Costs

    def timed(self, inputs: list[Any]) -> tuple[Any, list[float]]:
        """The outputs, and each operator's milliseconds, on this thread's number of threads."""

    def prepared(
        self, operators: Sequence[TimedOperator], schedule: Schedule, variant: Variant
    ) -> Run: ...

    def retire_threads(self) -> None:
        """Their OpenMP teams would go on counting against the cores, and slow everything else."""
