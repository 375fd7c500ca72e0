"""Takes measurements in a worker, within a budget, unless the store already has them."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_type_hints

import msgspec
import psutil
import torch

from dlprof_jupyter.base.errors import TrialError, WorkerLost
from dlprof_jupyter.base.progress import Deadline, progress_bar
from dlprof_jupyter.machine import store
from dlprof_jupyter.machine.affinity import allowed_cpus
from dlprof_jupyter.machine.allocator import KEEP_MEMORY
from dlprof_jupyter.machine.caches import read_caches
from dlprof_jupyter.machine.cores import count_cores, processor_name, read_text
from dlprof_jupyter.machine.topology import read_topology
from dlprof_jupyter.projection.replay.calls import Refusal
from dlprof_jupyter.projection.replay.pace import Pace, PaceHistory, pace_now, slower_of
from dlprof_jupyter.trials.kernel_choice import KernelChoice
from dlprof_jupyter.trials.pool import Pool

Job = TypeVar("Job")
Result = TypeVar("Result")

OUT_OF_TIME = Refusal("the time budget ran out")
BUSY_NOTE = "Other programs were using the cores during the replays, which are therefore too slow."

_KEPT_SECONDS, _KEPT_SECONDS_IF_BUSY = 30 * 86400, 300
_BUSY_SHARE = 0.1
_MOST_CRASHES = 5
# What was measured in a slow spell is measured again, for this long or this share of the time.
_SLOWED, _PATIENCE_SECONDS, _REPEAT_SHARE = 1.3, 1.5, 0.3
_QUIET = {f"{name}_VERBOSE": None for name in ("ONEDNN", "DNNL", "MKL")}
_SETTINGS = ("OMP_", "KMP_", "GOMP_", "MKL_", "ONEDNN_", "DNNL_", "ATEN_", "DLPROF_BENCHDNN")


class Replayer(ExitStack):
    """Use it in a `with` block. A worker starts only when something has to be measured."""

    def __init__(self, deadline: Deadline, most_threads: int) -> None:
        super().__init__()
        self.deadline = deadline
        self._patience = _PATIENCE_SECONDS
        cpus = cpus_in_use(most_threads)
        pool = self.enter_context(Pool(deadline, environment={**KEEP_MEMORY, **_QUIET}, cpus=cpus))
        self._jobs = pool.host(_JobRunner)
        self._crashes: list[str] = []
        self._has_recalled_busy = False
        self._busy_ns = self._running_ns = 0
        self._machine = _machine_key(len(cpus or ()))

    @property
    def was_busy(self) -> bool:
        """Whether other programs kept the worker waiting for its cores."""
        return self._busy_ns > _BUSY_SHARE * self._running_ns

    def notes(self) -> Iterator[str]:
        if self.was_busy or self._has_recalled_busy:
            yield BUSY_NOTE
        if self._crashes:
            yield f"Some measurements are missing; a second try repeats them. {self._crashes[0]}"

    def known(self, function: Callable[[Job], Result], threads: int) -> dict[Job, Result]:
        """Everything that the store holds for this function."""
        job_type, decoder = next(iter(get_type_hints(function).values())), _decoder(function)
        found = {}
        for key, value in store.recall(self._scope(function, threads)).items():
            with suppress(msgspec.MsgspecError):
                if (result := decoder.decode(value).result) is not None:
                    found[msgspec.json.decode(key, type=job_type)] = result
        return found

    def measure(
        self,
        function: Callable[[Job], Result],
        jobs: Iterable[Job],
        threads: int,
        title: str,
        turn: int = 0,
    ) -> dict[Job, Result | Refusal]:
        """Runs `function` on each job in order. An interrupt keeps what was measured.

        Each `turn` has its own measurements in the store.
        """
        scope = self._scope(function, threads) + (f" turn {turn}" if turn else "")
        decoder = _decoder(function)
        stored = store.recall(scope)
        results: dict[Job, Result | Refusal] = {}
        missing = []
        for job in dict.fromkeys(jobs):
            try:
                entry = decoder.decode(stored[msgspec.json.encode(job)])
                results[job] = entry.refusal or entry.result
                self._has_recalled_busy |= entry.busy
            except (KeyError, msgspec.MsgspecError):
                missing.append(job)
        if not missing:
            return results
        history, runs = PaceHistory(self._scope(pace_now, threads)), {}
        try:
            with progress_bar(title, len(missing)) as bar:
                for job in missing:
                    runs[job] = self._run(function, job, threads)
                    bar.update()
                history.add(run.pace for run in runs.values() if run.pace)
                self._repeat_slowed(runs, lambda job: self._run(function, job, threads), history)
        except BaseException:
            history.add(run.pace for run in runs.values() if run.pace)
            raise
        finally:
            self._remember(scope, runs, history)
        return results | {job: run.result for job, run in runs.items()}

    def _repeat_slowed(
        self,
        runs: "dict[Job, _Measurement]",
        run_again: "Callable[[Job], _Measurement]",
        history: PaceHistory,
    ) -> None:
        spent = sum(run.seconds for run in runs.values())
        spare = Deadline(min(self.deadline.left / 2, max(self._patience, spent * _REPEAT_SHARE)))
        while spare.left:
            slowed = [
                job
                for job, run in runs.items()
                if _is_slowed(run, history) and run.seconds < spare.left
            ]
            if not slowed:
                break
            for job in (job for job in slowed if spare.left):
                again, first = run_again(job), runs[job].pace
                if again.pace and first and history.slowness(again.pace) < history.slowness(first):
                    runs[job] = again
        self._patience = max(0.0, self._patience - spare.used)

    def _remember(self, scope: str, runs: "dict[Job, _Measurement]", history: PaceHistory) -> None:
        entries: dict[float, dict[bytes, bytes]] = {_KEPT_SECONDS: {}, _KEPT_SECONDS_IF_BUSY: {}}
        for job, run in runs.items():
            if run.pace:
                is_doubtful = self.was_busy or _is_slowed(run, history)
                part = "refusal" if isinstance(run.result, Refusal) else "result"
                kept = entries[_KEPT_SECONDS_IF_BUSY if is_doubtful else _KEPT_SECONDS]
                entry = {part: run.result, "busy": self.was_busy}
                kept[msgspec.json.encode(job)] = msgspec.json.encode(entry)
        for seconds, values in entries.items():
            store.remember(scope, values, seconds)

    def _run(self, function: Callable[[Job], Any], job: Job, threads: int) -> "_Measurement":
        if not self.deadline.left:
            return _Measurement(OUT_OF_TIME)
        if len(self._crashes) >= _MOST_CRASHES:
            return _Measurement(Refusal("too many replays crashed before it"))
        try:
            kernels = KernelChoice.current()
            run, waiting = self._jobs.call(_JobRunner.run, function, job, threads, kernels)
        except WorkerLost as error:
            if not self.deadline.left:
                return _Measurement(OUT_OF_TIME)
            self._crashes.append(str(error)[:200])
            return _Measurement(Refusal(self._crashes[-1]))
        except TrialError as error:
            return _Measurement(Refusal(str(error).removeprefix("MemoryError: ")[:200]))
        self._running_ns += round(1e9 * run.seconds)
        self._busy_ns += waiting
        return run

    def _scope(self, function: Callable[..., Any], threads: int) -> str:
        return f"{self._machine} {function.__name__} {threads}"


def cpus_in_use(threads: int) -> list[int] | None:
    """The caller's, narrowed to its memory node if the threads fit on it."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    cores, here = read_topology().cores, psutil.Process().cpu_num()
    node = next((core.node for core in cores if here in core.cpus), None)
    nearby = [core for core in cores if core.node == node]
    if len(cores) > len(nearby) >= threads:
        return [cpu for core in nearby for cpu in core.cpus]
    return sorted(allowed_cpus())


class _Measurement(NamedTuple):
    result: Any
    pace: Pace | None = None
    """None if it did not finish, and might another time."""
    seconds: float = 0


def _is_slowed(run: _Measurement, history: PaceHistory) -> bool:
    # What holds no time, such as the shapes of outputs, is right at any pace.
    is_timing = not isinstance(run.result, Refusal | list)
    return is_timing and run.pace is not None and history.slowness(run.pace) > _SLOWED


class _JobRunner:
    """In the worker."""

    def run(
        self, function: Callable[[Any], Any], job: Any, threads: int, kernels: KernelChoice
    ) -> tuple[_Measurement, int]:
        kernels.apply()
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        before = pace_now()
        started, waited = time.perf_counter(), _waited_ns()
        result = function(job)
        # With more threads than cores, waiting is part of what is being measured.
        waited = _waited_ns() - waited if threads <= len(allowed_cpus()) else 0
        seconds = time.perf_counter() - started
        return _Measurement(result, slower_of(before, pace_now()), seconds), waited


def _waited_ns() -> int:
    fields = read_text(Path("/proc/thread-self/schedstat")).split()
    return int(fields[1]) if len(fields) > 1 else 0


def _decoder(function: Callable[..., Any]) -> "msgspec.json.Decoder[Any]":
    returned = get_type_hints(function)["return"]
    kinds = [kind for kind in getattr(returned, "__args__", ()) if kind is not Refusal]
    result = kinds[0] if Refusal in getattr(returned, "__args__", ()) else returned
    fields = [("result", result | None, None), ("refusal", Refusal | None, None)]
    return msgspec.json.Decoder(msgspec.defstruct("Entry", [*fields, ("busy", bool, False)]))


def _machine_key(cpus: int) -> str:
    facts = (
        (processor_name(), read_caches(), count_cores().usable, cpus),
        (torch.__version__, torch.version.git_version, version("dlprof-jupyter")),
        sorted(
            (name, value)
            for name, value in os.environ.items()
            if name.startswith(_SETTINGS) and not name.endswith(("_OK", "_THREADS", "_TIMESTAMP"))
        ),
        os.environ.get("LD_PRELOAD"),
        KernelChoice.current(),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
