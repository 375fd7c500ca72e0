"""What profiling costs, beside torch.profiler in the same run.

python -m benchmarks.capture [latency | short | overhead | memory | leaks]...

Each measurement of time or peak memory has a process of its own.
"""

import gc
import json
import resource
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import psutil
import torch

import dlprof_jupyter as dl
from benchmarks.workloads import Workload, build

EVENTS, SHORT_SECONDS, LOOP_SECONDS, ROUNDS = 250_000, 7, 60, 3
PROFILERS: dict[str, Callable[[], Any]] = {
    "none": nullcontext,
    "torch": lambda: torch.profiler.profile(record_shapes=True),
    "full": lambda: dl.record(full=True),
    "default": dl.record,
}


def warmed(name: str) -> Workload:
    """Both profilers have been used once, so that no side pays for imports."""
    workload = build(name)
    for profiler in ("torch", "default", "none", "none"):
        with PROFILERS[profiler]():
            workload.step()
    return workload


def measure(name: str, profiler: str, steps: int) -> dict[str, float]:
    workload = warmed(name)
    started = time.perf_counter()
    with PROFILERS[profiler]() as active:
        for _ in range(steps):
            workload.step()
        ended = time.perf_counter()
    if profiler == "torch":
        active.key_averages(group_by_input_shape=True)
    done = time.perf_counter()
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"after": done - ended, "total": done - started, "peak_mb": peak_mb}


def in_new_process(name: str, profiler: str, steps: int) -> dict[str, float]:
    command = [sys.executable, "-m", __spec__.name, "--measure", name, profiler, str(steps)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def steps_lasting(workload: Workload, seconds: float) -> int:
    started, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < 5:
        workload.step()
        steps += 1
    return round(steps * seconds / elapsed)


def latency() -> None:
    workload = warmed("tiny_mlp")
    with PROFILERS["torch"]() as one_step:
        workload.step()
    steps = round(EVENTS / len(one_step.profiler.kineto_results.events()))
    sides = ("torch", "full", "default")
    runs = [
        {side: in_new_process("tiny_mlp", side, steps) for side in sides} for _ in range(ROUNDS)
    ]
    for side in sides:
        figures = {key: statistics.median(run[side][key] for run in runs) for key in runs[0][side]}
        gains = {
            key: statistics.median(run["torch"][key] / run[side][key] for run in runs)
            for key in ("after", "total")
        }
        print(
            f"{side}: {figures['after']:.2f} s after the code ({gains['after']:.0f}x), "
            f"{figures['total']:.2f} s in all ({gains['total']:.1f}x), "
            f"peak {figures['peak_mb']:.0f} MB"
        )


def short() -> None:
    compare("tiny_mlp", SHORT_SECONDS, ROUNDS)


def overhead() -> None:
    for name in ("tiny_mlp", "dlrm"):
        compare(name, LOOP_SECONDS, 1)


def compare(name: str, length: float, rounds: int) -> None:
    """Whole runs differ by more than the target here, so the cost is also added up from parts."""
    workload = warmed(name)
    steps = steps_lasting(workload, length)
    seconds: dict[str, list[float]] = {"none": [], "default": []}
    slowed, outside = [], []
    for side in ("none", "default", "default", "none") * rounds:
        started = time.perf_counter()
        with PROFILERS[side]() as active:
            for _ in range(steps):
                workload.step()
        seconds[side].append(time.perf_counter() - started)
        if active:
            stats = active.profile.stats
            slowed.append(stats.recorded_share * (1 - 1 / (stats.slowdown or 1)))
            outside.append(1000 * seconds[side][-1] / active.profile.wall_ms - 1)
    parts = {
        "reading": statistics.mean(outside),
        "recorded steps": statistics.mean(slowed),
        "timing": timing_cost(workload),
    }
    print(
        f"{name}, {length} s: {sum(parts.values()):.2%} from parts "
        f"({', '.join(f'{part} {share:.2%}' for part, share in parts.items())}); "
        f"whole runs {sum(seconds['default']) / sum(seconds['none']) - 1:+.1%}, "
        f"plain runs {[round(s, 1) for s in seconds['none']]} s"
    )


def timing_cost(workload: Workload) -> float:
    """Unrecorded steps, with the patches in place and taken out by turns."""
    batch = max(1, steps_lasting(workload, 0.1))
    ratios = []
    with dl.record() as recording:
        patches, sampler = recording._run._patches, recording._run._sampler
        while sampler.whole_until is None:
            workload.step()
        sampler.failure = RuntimeError("no more windows")
        deadline = time.perf_counter() + 20
        while time.perf_counter() < deadline:
            seconds = {True: 0.0, False: 0.0}
            for patched in (True, False, False, True):
                patches._apply(patched)
                started = time.perf_counter()
                for _ in range(batch):
                    workload.step()
                seconds[patched] += time.perf_counter() - started
            ratios.append(seconds[True] / seconds[False])
    return statistics.median(ratios) - 1


def memory() -> None:
    steps = steps_lasting(warmed("tiny_mlp"), LOOP_SECONDS)
    plain = in_new_process("tiny_mlp", "none", 1000)["peak_mb"]
    for length in (steps, 10 * steps):
        run = in_new_process("tiny_mlp", "default", length)
        print(
            f"{length:,} steps, {run['total']:.0f} s: {run['peak_mb'] - plain:+.0f} MB at the peak"
        )


def leaks() -> None:
    workload, process = warmed("tiny_mlp"), psutil.Process()
    for done in range(1, 201):
        with dl.record():
            for _ in range(5):
                workload.step()
        if done % 50 == 0:
            gc.collect()
            print(
                f"{done} profiles: {process.memory_info().rss / 2**20:.1f} MB, "
                f"{len(gc.get_objects()):,} objects, {process.num_fds()} descriptors, "
                f"{threading.active_count()} threads"
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2], sys.argv[3], int(sys.argv[4]))))
    else:
        benchmarks = {run.__name__: run for run in (latency, short, overhead, memory, leaks)}
        for chosen in sys.argv[1:] or benchmarks:
            benchmarks[chosen]()
