"""The worker processes of one search. Each holds one object, whose methods the caller runs."""

import gc
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar, TypeVarTuple

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.trials.worker import Worker

T = TypeVar("T")
R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")
Environment = Mapping[str, str | None]
"""Variables to add; None removes one."""

_SPARE_SECONDS = 30


@dataclass(eq=False)
class _Process:
    worker: Worker
    environment: Environment
    marks: set[str] = field(default_factory=set)
    is_busy: bool = False


class Pool(ExitStack):
    """A call may take what is left until the deadline, and `grace` seconds more."""

    def __init__(
        self,
        deadline: Deadline,
        grace: float = 0,
        environment: Environment | None = None,
        cpus: Iterable[int] | None = None,
    ) -> None:
        super().__init__()
        self._deadline, self._grace = deadline, grace
        self._environment, self._cpus = environment or {}, cpus
        self._idle: list[_Process] = []

    @property
    def timeout(self) -> float:
        return self._deadline.left + self._grace

    def host(
        self,
        make: Callable[[], T],
        environment: Environment | None = None,
        marks: Collection[str] = (),
    ) -> "Hosted[T]":
        """`marks` name what the object does to its process for good. Only its like may follow."""
        return Hosted(self, make, environment or {}, marks)

    def start_spare(self, load: Callable[[], object]) -> None:
        """A worker for later, which meanwhile runs `load` to import what will be needed."""
        process = self._new({})
        process.worker.start(load)
        process.is_busy = True
        self._idle.append(process)

    def await_spares(self) -> None:
        """So that none is still starting while something is timed."""
        for process in (one for one in self._idle if one.is_busy):
            process.is_busy = False
            # Whoever gets it next meets the same error, or a new worker.
            with suppress(TrialError):
                process.worker.result(max(self.timeout, _SPARE_SECONDS))
        self._idle = [one for one in self._idle if one.worker.alive]

    def end_idle(self) -> None:
        """For a measurement that needs a heap without a history."""
        while self._idle:
            self._idle.pop().worker.close()

    def take(self, environment: Environment, marks: Collection[str]) -> _Process:
        self.await_spares()
        fitting = [p for p in self._idle if p.environment == environment and p.marks <= {*marks}]
        if fitting:
            self._idle.remove(process := max(fitting, key=lambda one: len(one.marks)))
        else:
            process = self._new(environment)
        process.marks.update(marks)
        return process

    def give_back(self, process: _Process) -> None:
        self._idle.append(process)

    def _new(self, environment: Environment) -> _Process:
        worker = Worker({**self._environment, **environment}, self._cpus)
        return _Process(self.enter_context(worker), environment)


class Hosted(Generic[T]):
    """An object in a worker. It is made at the first call, and again if that worker is lost."""

    def __init__(
        self, pool: Pool, make: Callable[[], T], environment: Environment, marks: Collection[str]
    ) -> None:
        self._pool, self._make, self._needs = pool, make, (environment, marks)
        self._process: _Process | None = None
        self._is_made = False

    @property
    def worker(self) -> Worker:
        """Asking for it starts one, if there is none."""
        if self._process is None or not self._process.worker.alive:
            self._process, self._is_made = self._pool.take(*self._needs), False
        return self._process.worker

    def call(
        self,
        method: Callable[[T, *Arguments], R],
        *arguments: *Arguments,
        timeout: float | None = None,
    ) -> R:
        self.start(method, *arguments)
        value: R = self.result(timeout)
        return value

    def start(self, method: Callable[[T, *Arguments], Any], *arguments: *Arguments) -> None:
        """The first half of `call`, for running several at once."""
        worker = self.worker
        worker.start(_call, None if self._is_made else self._make, method, *arguments)

    def result(self, timeout: float | None = None) -> Any:
        assert self._process is not None
        value = self._process.worker.result(self._pool.timeout if timeout is None else timeout)
        self._is_made = True
        return value

    def bound(self, method: Callable[[T], R]) -> Callable[[], R]:
        """For sending to `worker`, after a call has made the object."""
        return partial(_call, None, method)

    def release(self, reuse_worker: bool = True) -> None:
        """Drops the object, after closing it if it is an ExitStack."""
        process, self._process = self._process, None
        if process is None:
            return
        if reuse_worker and process.worker.alive:
            process.worker.start(_drop)
            process.is_busy = True
            self._pool.give_back(process)
        else:
            process.worker.close()


_held: list[object] = []
"""In a worker: its object."""


def _call(make: Callable[[], Any] | None, method: Callable[..., R], *arguments: Any) -> R:
    if make is not None:
        _drop()
        _held.append(make())
    return method(_held[0], *arguments)


def _drop() -> None:
    if _held:
        if isinstance(held := _held.pop(), ExitStack):
            held.close()
        del held
        gc.collect()
