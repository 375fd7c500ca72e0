"""Recording and simulating on a real GPU: `python -m benchmarks.gpu_live`.

A few steps are recorded at one batch size. Their simulation, as it is and with the batch doubled,
is set against unprofiled runs.
"""

import time
from collections.abc import Callable
from statistics import fmean, geometric_mean, median

import torch

import dlprof_jupyter as dl
from benchmarks.workloads import WORKLOADS

# For each model, a batch at which the host sets the pace and one at which the GPU does.
BATCHES = {"resnet50": (8, 128), "bert": (4, 64), "gpt2": (2, 32), "inception": (16, 1024)}
STEPS = 8


def warm_step(name: str, batch: int) -> Callable[[], float]:
    with torch.device("cuda"):
        workload = WORKLOADS[name](batch)

    def step() -> float:
        # Reading the loss waits for the GPU, so each step holds its own kernels.
        return workload.step().item()

    for _ in range(3):
        step()
    return step


def real_ms(step: Callable[[], float]) -> float:
    def one() -> float:
        started = time.perf_counter()
        step()
        return 1e3 * (time.perf_counter() - started)

    return median(one() for _ in range(STEPS))


def main() -> None:
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    errors: dict[str, list[float]] = {"recorded": [], "unprofiled": [], "doubled": []}
    for name, batches in BATCHES.items():
        for batch in batches:
            step = warm_step(name, batch)
            real = real_ms(step)
            with dl.record(full=True) as recording:
                for _ in range(STEPS):
                    step()
                    recording.step()
            doubled = real_ms(warm_step(name, 2 * batch))
            result = dl.simulate(recording.profile, batch_scale=2)
            pairs = {
                "recorded": (result.unchanged_ms, result.measured_ms),
                "unprofiled": (result.unchanged_ms, real),
                "doubled": (result.step_ms, doubled),
            }
            for title, (simulated, measured) in pairs.items():
                errors[title].append(abs(simulated / measured - 1))
            figures = (f"{title} {a:.1f} for {b:.1f} ms" for title, (a, b) in pairs.items())
            print(f"{name}, batch {batch}:", ", ".join(figures), flush=True)
    for title, each in errors.items():
        print(f"{title}: {geometric_mean(each):.1%}, mean {fmean(each):.1%}, worst {max(each):.1%}")


if __name__ == "__main__":
    main()
