"""`dl.optimize`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from dlprof_jupyter import reports
from dlprof_jupyter.optimization.code import code_for
from dlprof_jupyter.optimization.results import Optimization
from dlprof_jupyter.optimization.search import search_remedies
from dlprof_jupyter.optimization.subject import Subject


def optimize(
    step: Callable[[], Any],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    budget: float = 300,
    allow: Iterable[str] = (),
) -> Optimization:
    """Find the remedies that make `step` faster without changing its results.

    Everything runs on copies in worker processes; nothing changes before `.apply()`. `allow` names
    remedies that change more than speed, such as "bf16" and "int8", which cost precision.
    """
    given = Subject(step, model, optimizer)
    subject = given.unwrapped()
    found = search_remedies(subject, budget, allow)
    result = Optimization(
        _subject=subject,
        _plan=found.plan,
        _proof=found.proof,
        _tried=found.trials,
        code=code_for(given, found.plan),
        tolerance=found.tolerance,
        notes=found.notes,
    )
    reports.publish("optimization", result)
    return result
