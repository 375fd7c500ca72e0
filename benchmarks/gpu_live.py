"""Recording and simulating on a real GPU: `python -m benchmarks.gpu_live`.

A run is recorded at one batch size, in full and sampled. Its simulation with the batch doubled is
set against an unprofiled run of that batch.
"""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean, geometric_mean, median
from typing import Any

import torch

import dlprof_jupyter as dl
from benchmarks.workloads import WORKLOADS
from dlprof_jupyter.trials.timing import sample

# For each model, a batch at which the host sets the pace and one at which the GPU does.
BATCHES = {"resnet50": (8, 128), "bert": (4, 64), "gpt2": (2, 32), "inception": (16, 1024)}
STEPS, SAMPLED_STEPS = 8, 100


def warm_step(name: str, batch: int) -> Callable[[], float]:
    with torch.device("cuda"):
        workload = WORKLOADS[name](batch)

    def step() -> float:
        # Reading the loss waits for the GPU, so each step holds its own kernels.
        return workload.step().item()

    for _ in range(3):
        step()
    return step


def simulated(step: Callable[[], float], steps: int, full: bool) -> Any:
    with dl.record(full=full) as recording:
        for _ in range(steps):
            step()
            recording.step()
    return dl.simulate(recording.profile, batch_scale=2)


def main() -> None:
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    errors: dict[str, list[float]] = defaultdict(list)
    for name, batches in BATCHES.items():
        for bound, batch in zip(("host", "GPU"), batches, strict=True):
            step = warm_step(name, batch)
            whole, sampled = simulated(step, STEPS, True), simulated(step, SAMPLED_STEPS, False)
            doubled = median(sample(warm_step(name, 2 * batch), fewest=STEPS))
            pairs = {
                "doubled, from a full profile": (whole.step_ms, doubled),
                "doubled, from a sampled one": (sampled.step_ms, doubled),
            }
            for title, (ours, measured) in pairs.items():
                errors[f"Bound by the {bound}, {title}"].append(abs(ours / measured - 1))
            figures = (f"{ours:.1f} for {measured:.1f} ms" for ours, measured in pairs.values())
            print(f"{name}, batch {batch}:", ", ".join(figures), flush=True)
    for title, each in errors.items():
        print(f"{title}: {geometric_mean(each):.1%}, mean {fmean(each):.1%}, worst {max(each):.1%}")


if __name__ == "__main__":
    main()
