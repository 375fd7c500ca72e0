"""In a worker: stops a function that was taken for one step, and turns out to be a whole job."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.optimization.changes import Call, Changes, Depth, Handler

_MOST_UPDATES, _MOST_SLOW_CALLS = 5, 4


class WholeJob(BaseException):
    """No `except Exception` of the user's may swallow it."""


@contextmanager
def stopping_a_job(model: nn.Module, seconds: float) -> Iterator[None]:
    """A job updates again and again, generates, or is still calling the model after that long."""
    deadline, counts = Deadline(seconds), Counter[int]()

    def updated(optimizer: object, *_: Any) -> None:
        counts[id(optimizer)] += 1
        if counts[id(optimizer)] > _MOST_UPDATES:
            raise WholeJob

    def called(module: nn.Module, arguments: Any) -> None:
        counts[id(module)] += 1
        if counts[id(module)] > _MOST_SLOW_CALLS and (not deadline.left or is_decoding(arguments)):
            raise WholeJob

    with Changes() as watching, register_optimizer_step_post_hook(updated):
        for module in _outer_modules(model):
            watching.handle(module, _Counted, "one step", called)
        yield


def is_decoding(arguments: Any) -> bool:
    """Whether a call goes on from a cache, as in `generate`."""
    args, kwargs = arguments
    caches = (one for one in (*args, *kwargs.values()) if hasattr(type(one), "get_seq_length"))
    return any(one.get_seq_length() > 0 for one in caches)


def _outer_modules(model: nn.Module) -> list[nn.Module]:
    """Frameworks often go around the model's own call. A shared activation is no sign of a job."""
    return [model, *(one for one in model.children() if next(one.parameters(), None) is not None)]


class _Counted(Handler):
    depth = Depth.OBSERVER

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.options["one step"](self.module, (args, kwargs))
        return proceed(*args, **kwargs)
