"""The speed-up of dl.optimize, re-measured in fresh processes beside torch.compile alone.

python -m benchmarks.optimize [--budget SECONDS] [WORKLOAD...]
"""

import argparse
import statistics
import time
from functools import partial

import dlprof_jupyter as dl
from benchmarks import optimize as importable
from benchmarks.workloads import WORKLOADS, build
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.trials.pool import Pool
from dlprof_jupyter.trials.timing import block_ms, sample, speedup_of

# The usual way, with its default options.
COMPILE_ALONE = """
import torch
model._compiled_call_impl = torch.compile(lambda *a, **k: model._call_impl(*a, **k))
"""


class Prepared:
    def __init__(self, name: str, code: str) -> None:
        workload = build(name)
        exec(
            code, {"step": workload.step, "model": workload.model, "optimizer": workload.optimizer}
        )
        self._step = workload.step
        sample(workload.step, 0.2, fewest=2)

    def block(self) -> float:
        return block_ms(self._step, 0.2)


def remeasured(name: str, code: str, seconds: float = 10) -> tuple[float, float, float]:
    """Eager milliseconds, and the speed-ups of the code and of torch.compile."""
    block = importable.Prepared.block
    with Pool(Deadline(3600)) as pool:
        copies = [
            pool.host(partial(importable.Prepared, name, c)) for c in ("", code, COMPILE_ALONE)
        ]
        for copy in copies:
            copy.start(block)
        for copy in copies:
            copy.result()
        rounds: list[list[float]] = []
        deadline = Deadline(seconds)
        while len(rounds) < 7 or deadline.left:
            times = {copy: copy.call(block) for copy in copies[:: 1 if len(rounds) % 2 else -1]}
            rounds.append([times[copy] for copy in copies])
    ours, compiled = (speedup_of([(one[0], one[n]) for one in rounds]) for n in (1, 2))
    return ours.baseline_ms, ours.ratio, compiled.ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=300)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    options, rows = parser.parse_args(), []
    for name in options.names:
        workload, started = build(name), time.perf_counter()
        result = dl.optimize(
            workload.step, workload.model, workload.optimizer, budget=options.budget
        )
        took = time.perf_counter() - started
        eager_ms, ours, compiled = remeasured(name, result.code)
        rows.append((ours, compiled, abs(result.speedup / ours - 1)))
        print(
            f"{result}\n{name}: eager {eager_ms:.4g} ms; claimed {result.speedup:.2f}x in "
            f"{took:.0f} s, re-measured {ours:.2f}x; torch.compile alone {compiled:.2f}x\n",
            flush=True,
        )
    ours, compiled, gaps = zip(*rows, strict=True)
    print(
        f"Geometric mean {statistics.geometric_mean(ours):.2f}x, least {min(ours):.2f}x; "
        f"torch.compile {statistics.geometric_mean(compiled):.2f}x; claims off by {max(gaps):.1%}"
    )


if __name__ == "__main__":
    main()
