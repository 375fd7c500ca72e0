"""Step-time error of dl.predict, and the coverage, speed and thread error of Profile.project.

python -m benchmarks.projection predict|replay [--short] [WORKLOAD...]
python -m benchmarks.projection log FILE

With --short, predict gives the workloads its two settings in turn instead of both to each, and
replay leaves out the thread error.
"""

import inspect
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

import dlprof_jupyter as dl
from benchmarks import projection as importable
from benchmarks.held_out import HELD_OUT
from benchmarks.workloads import WORKLOADS, Workload
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.trials.pool import Hosted
from dlprof_jupyter.trials.timing import sample
from dlprof_jupyter.trials.worker import Worker

BUILDERS: dict[str, Any] = WORKLOADS | HELD_OUT
# Threads, and the batch as a share of the workload's usual one.
SETTINGS = ((2, 1.5), (1, 0.5))
_BETWEEN_SECONDS = 1.0
SHORT = "--short" in sys.argv
_steps = []
"""In the worker: the real step."""


def built(name: str, share: float) -> Workload:
    torch.manual_seed(0)
    usual = inspect.signature(BUILDERS[name]).parameters["batch"].default
    return BUILDERS[name](round(usual * share))


def prepare(name: str, share: float, threads: int) -> None:
    torch.set_num_threads(threads)
    _steps[:] = [built(name, share).step]
    sample(_steps[-1], 0.5, fewest=2)


def real_ms(threads: int) -> float:
    """Predictions are for a quiet machine, so this is the quietest of three blocks."""
    torch.set_num_threads(threads)
    return min(statistics.median(sample(_steps[-1], 0.4)) for _ in range(3))


def profile_of_steps() -> Any:
    with dl.record() as recording:
        sample(_steps[-1], 1, fewest=3)
    return recording.profile


def summary(title: str, errors: list[float], noise: list[float]) -> None:
    if errors:
        sizes = [max(abs(error), 1e-3) for error in errors]
        print(
            f"{title}: geometric mean {statistics.geometric_mean(sizes):.1%}, mean "
            f"{statistics.fmean(sizes):.1%}, worst {max(sizes):.1%} of {len(sizes)}; the real "
            f"step's two timings differ by {statistics.fmean(noise):.1%} (worst {max(noise):.1%})"
        )


def beside_the_replays(
    measure: Callable[[], float], work: Callable[[], Any]
) -> tuple[Any, list[float]]:
    """The result of `work`, and `measure`'s times from before, between and after its replays."""
    times, call, due = [measure()], Hosted.call, [Deadline(_BETWEEN_SECONDS)]

    def interleaved(*arguments: Any, **options: Any) -> Any:
        if not due[0].left:
            times.append(measure())
            due[0] = Deadline(max(_BETWEEN_SECONDS, times[-1] / 1e3))
        return call(*arguments, **options)

    with mock.patch.object(Hosted, "call", interleaved):
        result = work()
    return result, [*times, measure()]


def block_of_real_steps() -> float:
    # After a pause, the first step finds the caches cold and the threads asleep.
    times = sample(_steps[-1], 0.3)
    return statistics.median(times[len(times) > 1 :])


def predict(names: list[str]) -> None:
    """The real step runs in a process of its own, in turns with the prediction's replays."""
    rows = []
    for place, name in enumerate(names):
        for threads, share in [SETTINGS[place % 2]] if SHORT else SETTINGS:
            with Worker() as worker:
                worker.start(importable.prepare, name, share, threads)
                step = built(name, share).step
                worker.result()
                prediction, times = beside_the_replays(
                    partial(worker.call, importable.block_of_real_steps),
                    partial(dl.predict, step, threads=threads),
                )
            real, (low, high) = statistics.median(times), prediction.interval_ms
            before, after = statistics.median(times[::2]), statistics.median(times[1::2])
            error = prediction.step_ms / real - 1
            rows.append((name in HELD_OUT, error, abs(before - after) / real, low <= real <= high))
            parts = " + ".join(f"{ms:.4g}" for ms in prediction.parts.values())
            print(
                f"{name} {threads} threads, batch x{share}: real {real:.4g} ms ({len(times)}), "
                f"predicted {parts}: {error:+.1%}, within {high / prediction.step_ms - 1:.0%}",
                flush=True,
            )
    for title, held_out in (("Workload set", False), ("Held out", True)):
        summary(title, *([row[n] for row in rows if row[0] == held_out] for n in (1, 2)))
    print(f"The interval holds the real time in {sum(row[3] for row in rows)} of {len(rows)}.")


def replay(names: list[str]) -> None:
    errors, noise = [], []
    for name in names:
        prepare(name, 1, 2)
        profile, seconds = profile_of_steps(), []
        with tempfile.TemporaryDirectory() as os.environ["DLPROF_CACHE"]:
            for _ in ("cold", "cached"):
                started = time.perf_counter()
                projection = profile.project()
                seconds.append(time.perf_counter() - started)
            print(
                f"{name}: coverage {projection.coverage:.1%}, efficiency "
                f"{projection.efficiency:.0%}, {seconds[0]:.1f} s cold, {seconds[1]:.2f} s cached"
            )
            if SHORT:
                continue
            # Reading a profile enlarges this process's heap, which would hide page faults.
            with Worker() as worker:
                worker.call(importable.prepare, name, 1, 1)
                before = worker.call(importable.real_ms, 1)
                predicted = profile.project(threads=1).step_ms
                after = worker.call(importable.real_ms, 1)
        errors.append(predicted / min(before, after) - 1)
        noise.append(abs(before - after) / min(before, after))
        print(f"  on 1 thread: {errors[-1]:+.1%}")
    summary("From a profile on 2 threads to 1", errors, noise)


def log(paths: list[str]) -> None:
    started, projection = time.perf_counter(), dl.load(paths[0]).project()
    print(f"Coverage {projection.coverage:.1%} in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    part, *chosen = (word for word in sys.argv[1:] if word != "--short")
    with tempfile.TemporaryDirectory() as os.environ["DLPROF_CACHE"]:
        everything = BUILDERS if part == "predict" else WORKLOADS
        {"predict": predict, "replay": replay, "log": log}[part](chosen or list(everything))
