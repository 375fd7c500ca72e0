"""The operator scheduler against eager PyTorch at its best thread count, and against aot_eager.

python -m benchmarks.scheduler [MODEL ...] [--mode inference|training] [--quick]

Contestants take turns in one process. Between turns OpenMP's idle threads are ended and each
contestant runs untimed for a while, so none inherits another's spinning threads or cold caches.
A training step includes the loss and an SGD update.
"""

import argparse
import copy
import os
import statistics
from collections import defaultdict
from collections.abc import Callable

import torch

from benchmarks.scheduler_models import CASES, BatchedTowers
from dlprof_jupyter.machine.topology import read_topology
from dlprof_jupyter.scheduler import policy
from dlprof_jupyter.scheduler.report import schedules
from dlprof_jupyter.threads import openmp
from dlprof_jupyter.threads.settings import scheduler_activity
from dlprof_jupyter.trials.timing import block_ms, sample, speedup_of

Step = Callable[[], object]


def step_of(model: torch.nn.Module, inputs: tuple, training: bool, compiler: str | None) -> Step:
    model = copy.deepcopy(model).train(training)
    call = torch.compile(model, backend=compiler) if compiler else model
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def train() -> None:
        optimizer.zero_grad()
        call(*inputs).square().mean().backward()
        optimizer.step()

    def infer() -> None:
        with torch.no_grad():
            call(*inputs)

    return train if training else infer


def contest(name: str, batch: int, training: bool, rounds: int) -> tuple[float, float, float]:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, inputs = CASES[name].build(batch)
    cores = read_topology().usable
    steps = {c: step_of(model, inputs, training, c) for c in (None, "aot_eager", "dlprof")}
    torch.set_num_threads(cores)
    learning_steps = 0
    while not learning_steps or scheduler_activity.is_learning():
        steps["dlprof"]()
        learning_steps += 1

    entries = [(c, n) for c in (None, "aot_eager") for n in policy.thread_ladder(cores)]
    if name == "towers":
        steps["batched"] = step_of(BatchedTowers(), inputs, training, None)
        entries.append(("batched", cores))
    times = defaultdict(list)
    for _ in range(rounds):
        for compiler, threads in [*entries, ("dlprof", cores)]:
            openmp.runtime().rest()
            torch.set_num_threads(threads)
            sample(steps[compiler], 0.03)
            times[compiler, threads].append(block_ms(steps[compiler], 0.08))

    def best(compiler: str | None) -> tuple[str | None, int]:
        own = (entry for entry in times if entry[0] == compiler)
        return min(own, key=lambda entry: statistics.median(times[entry]))

    ours, aot = (
        speedup_of(list(zip(times[best(None)], times[best(compiler)], strict=True)))
        for compiler in ("dlprof", "aot_eager")
    )
    # What sharing one thread's work perfectly among the cores would give.
    ideal = cores * speedup_of(list(zip(times[best(None)], times[None, 1], strict=True))).ratio
    plan = schedules.latest[-1].chosen or "Dynamo's own graph"
    if "batched" in steps:
        batched = speedup_of(list(zip(times[best(None)], times["batched", cores], strict=True)))
        plan = f"{plan} (batched products: {batched.ratio:.2f})"
    print(
        f"| {name} | {batch} | {'training' if training else 'inference'} "
        f"| {ours.baseline_ms:.2f} ({best(None)[1]}) | {aot.ratio:.2f} "
        f"| {ours.ratio:.2f} ({ours.low:.2f} to {ours.high:.2f}) | {ideal:.2f} | {plan} "
        f"| {learning_steps} |",
        flush=True,
    )
    return ours.ratio, aot.ratio, ideal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES))
    parser.add_argument("--mode", choices=["inference", "training"])
    parser.add_argument("--quick", action="store_true", help="small batches, three rounds")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(CASES):
        parser.error(f"no model named {', '.join(unknown)}; choose from {', '.join(CASES)}")
    if "OMP_WAIT_POLICY" in os.environ:
        print("OMP_WAIT_POLICY is set, so eager is not at its default.\n")
    torch._dynamo.config.recompile_limit = 64
    print(
        "| Model | Batch | Mode | Eager ms (threads) | aot_eager | dlprof | Ideal | Plan | Steps |"
    )
    print("| --- " * 9 + "|")
    ratios = defaultdict(list)
    for mode in [arguments.mode] if arguments.mode else ["inference", "training"]:
        for name in arguments.models:
            for batch in CASES[name].batches[: 1 if arguments.quick else 2]:
                result = contest(name, batch, mode == "training", 3 if arguments.quick else 25)
                ratios["wide models" if CASES[name].wide else "chains", mode].append(result)
    print()
    for (group, mode), results in ratios.items():
        ours, aot, ideal = map(statistics.geometric_mean, zip(*results, strict=True))
        least = min(result[0] for result in results)
        print(
            f"- {group}, {mode}: {ours:.2f}x (least {least:.2f}x); aot_eager {aot:.2f}x", end="; "
        )
        print(f"ideal {ideal:.2f}x")


if __name__ == "__main__":
    main()
