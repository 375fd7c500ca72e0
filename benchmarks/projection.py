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
from typing import Any

import torch

import dlprof_jupyter as dl
from benchmarks import projection as importable
from benchmarks.held_out import HELD_OUT
from benchmarks.workloads import WORKLOADS, Workload
from dlprof_jupyter.trials.timing import sample
from dlprof_jupyter.trials.worker import Worker

BUILDERS: dict[str, Any] = WORKLOADS | HELD_OUT
# Threads, and the batch as a share of the workload's usual one.
SETTINGS = ((2, 1.5), (1, 0.5))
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


def predict(names: list[str]) -> None:
    """The real step runs in a process of its own, before and after the prediction."""
    rows = []
    for place, name in enumerate(names):
        for threads, share in [SETTINGS[place % 2]] if SHORT else SETTINGS:
            with Worker() as worker:
                worker.start(importable.prepare, name, share, threads)
                step = built(name, share).step
                worker.result()
                before, started = worker.call(importable.real_ms, threads), time.perf_counter()
                prediction = dl.predict(step, threads=threads)
                took = time.perf_counter() - started
                after = worker.call(importable.real_ms, threads)
            real, (low, high) = min(before, after), prediction.interval_ms
            error = prediction.step_ms / real - 1
            rows.append((name in HELD_OUT, error, abs(before - after) / real, low <= real <= high))
            parts = " + ".join(f"{ms:.4g}" for ms in prediction.parts.values())
            print(
                f"{name} {threads} threads, batch x{share}: real {before:.4g} and {after:.4g} ms, "
                f"predicted {parts}: {error:+.1%} in {took:.0f} s",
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
