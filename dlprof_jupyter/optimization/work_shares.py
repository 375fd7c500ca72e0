"""In a worker: what kinds of work a step's time goes to, by which the search orders remedies."""

import re
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dlprof_jupyter.torch_compat.autograd import is_in_backward
from dlprof_jupyter.torch_compat.operators import LightDispatchMode, name_of


class Shares(NamedTuple):
    convolutions: float = 0
    products: float = 0
    norms_and_pooling: float = 0
    optimizer: float = 0
    other: float = 0


_BY_NAME = {
    "convolutions": re.compile(r"conv"),
    "products": re.compile(r"mm$|matmul|linear|attention|rnn"),
    "norms_and_pooling": re.compile(r"batch_norm|pool"),
}


def work_shares(step: Callable[[], object]) -> Shares:
    timer = _OperatorTimer()
    with (
        register_optimizer_step_pre_hook(timer.begin_update),
        register_optimizer_step_post_hook(timer.end_update),
        timer,
    ):
        step()
    total = sum(timer.seconds.values()) or 1
    return Shares(**{work: part / total for work, part in timer.seconds.items()})


class _OperatorTimer(LightDispatchMode):
    sees_remedies = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seconds: dict[str, float] = defaultdict(float)
        self._is_updating = False

    def begin_update(self, *_: Any) -> None:
        self._is_updating = True

    def end_update(self, *_: Any) -> None:
        self._is_updating = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        seconds = time.perf_counter() - started
        named = (work for work, pattern in _BY_NAME.items() if pattern.search(name_of(func)))
        # A closure's forward and backward pass also run inside the optimizer's step.
        is_update = self._is_updating and not (torch.is_grad_enabled() or is_in_backward())
        self.seconds["optimizer" if is_update else next(named, "other")] += seconds
        return result
