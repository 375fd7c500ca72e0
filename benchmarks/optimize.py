"""The speed-up of dl.optimize, re-measured in fresh processes beside torch.compile.

python -m benchmarks.optimize [--budget SECONDS] [--allow bf16,compile] [--held-out] [WORKLOAD...]

torch.compile gets its default options and a fused optimizer. The share of the peak counts eager's
operations, so Winograd's algorithm can take it above 100%.
"""

import argparse
import statistics
import time
from functools import partial

import torch

import dlprof_jupyter as dl
from benchmarks import optimize as importable
from benchmarks.held_out import HELD_OUT
from benchmarks.workloads import WORKLOADS, Workload
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.projection.ceilings import measure_ceilings
from dlprof_jupyter.trials.pool import Pool
from dlprof_jupyter.trials.timing import block_ms, sample, speedup_of

COMPILE = """
import torch
for group in optimizer.param_groups:
    group["fused"] = not any(getattr(one, "sparse", False) for one in model.modules())
model._compiled_call_impl = torch.compile(lambda *a, **k: model._call_impl(*a, **k))
"""


def build(name: str) -> Workload:
    torch.manual_seed(0)
    return (WORKLOADS | HELD_OUT)[name]()


def operations_in_a_step(name: str) -> float:
    workload = build(name)
    with dl.record(full=True) as recording:
        workload.step()
    return float(recording.profile.ops.flops.sum())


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
        copies = [pool.host(partial(importable.Prepared, name, c)) for c in ("", code, COMPILE)]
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
    parser.add_argument("--allow", type=lambda words: words.split(","), default=())
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("names", nargs="*")
    options, rows = parser.parse_args(), []
    # The best of several, since a slow moment would flatter every share.
    peak = max(measure_ceilings("").peak("float32") for _ in range(3))
    print(f"The peak in float32 is {peak / 1e9:.0f} GFLOP/s.")
    for name in options.names or (HELD_OUT if options.held_out else WORKLOADS):
        workload, started = build(name), time.perf_counter()
        parts = (workload.step, workload.model, workload.optimizer)
        result = dl.optimize(*parts, budget=options.budget, allow=options.allow)
        took = time.perf_counter() - started
        eager_ms, ours, compiled = remeasured(name, result.code)
        share = operations_in_a_step(name) / (eager_ms / 1e3 / ours) / peak
        rows.append((ours, compiled, abs(result.speedup / ours - 1)))
        print(
            f"{result}\n{name}: eager {eager_ms:.4g} ms; claimed {result.speedup:.2f}x in "
            f"{took:.0f} s, re-measured {ours:.2f}x, {share:.0%} of the peak; torch.compile "
            f"{compiled:.2f}x; with {', '.join(result.remedies)}\n",
            flush=True,
        )
    ours, compiled, gaps = zip(*rows, strict=True)
    print(
        f"Geometric mean {statistics.geometric_mean(ours):.2f}x, least {min(ours):.2f}x; "
        f"torch.compile {statistics.geometric_mean(compiled):.2f}x; "
        f"{sum(gap <= 0.1 for gap in gaps)} of {len(gaps)} claims are within 10%"
    )


if __name__ == "__main__":
    main()
