"""In a worker: runs a job until its time is up, and sees each outermost call of its models."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from dlprof_jupyter.optimization.changes import Call, Changes, Depth, Handler
from dlprof_jupyter.torch_compat.autograd import is_in_backward


class Place(NamedTuple):
    model: int
    """Its position among the modules and optimizers that were copied with the job."""
    path: str


class _TimeIsUp(BaseException):
    """No `except Exception` of the user's may swallow it."""


class JobWatch:
    """Stops the job at the first call after `seconds`, once it has made `fewest_calls`."""

    def __init__(self, seconds: float, fewest_calls: int) -> None:
        self._seconds, self._fewest_calls = seconds, fewest_calls
        self._is_inside, self._thread = False, threading.get_ident()
        self.marks: list[float] = []
        """On the monotonic clock: the start, the end of each call, and the job's end if seen."""
        self.has_ended = False

    def run(self, job: Callable[[], object], modules: Mapping[nn.Module, Place]) -> None:
        with Changes() as watching, register_optimizer_step_post_hook(self._after_update):
            for module, place in modules.items():
                watching.handle(module, _Watched, "job", (self.meet, place))
            self.marks.append(time.monotonic())
            try:
                job()
            except _TimeIsUp:
                return
            self.marks.append(time.monotonic())
            self.has_ended = True

    def meet(self, place: Place, module: nn.Module, proceed: Call, args: Any, kwargs: Any) -> Any:
        # Gradient checkpointing calls layers again in the backward pass.
        if self._is_inside or threading.get_ident() != self._thread or is_in_backward():
            return proceed(*args, **kwargs)
        is_late = time.monotonic() - self.marks[0] > self._seconds
        if is_late and len(self.marks) > self._fewest_calls:
            self.stopping()
            raise _TimeIsUp
        self._is_inside = True
        try:
            return self.call(place, module, proceed, args, kwargs)
        finally:
            self._is_inside = False
            self.marks.append(time.monotonic())

    def call(self, place: Place, module: nn.Module, proceed: Call, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def updated(self, optimizer: Optimizer) -> None:
        raise NotImplementedError

    def stopping(self) -> None:
        """The job's frames are still on the stack."""

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        self.updated(optimizer)


class _Watched(Handler):
    depth = Depth.OBSERVER

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        meet, place = self.options["job"]
        return meet(place, self.module, proceed, args, kwargs)
