"""What-ifs against runs that were really changed, on this CPU: `python -m benchmarks.what_ifs`.

One operator is really run three times over, or the batch is really doubled. The prediction is
from a profile of the unchanged run, and the truth is from interleaved, unprofiled steps.
"""

import argparse
from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch
from torch import nn

import dlprof_jupyter as dl

REPEATS = 3
MODELS = {
    "MLP": (lambda: nn.Linear(512, 512), (128, 512)),
    "convolutions": (lambda: nn.Conv2d(32, 32, 3, padding=1), (4, 32, 28, 28)),
}


def training(name: str, batch_scale: int = 1, repeats: int = 1) -> Callable[[], None]:
    make, (batch, *shape) = MODELS[name]
    layers = nn.ModuleList(make() for _ in range(4))
    optimizer = torch.optim.SGD(layers.parameters(), lr=1e-4)
    inputs, table = torch.randn(batch * batch_scale, *shape), torch.rand(batch_scale << 15)

    def step() -> None:
        optimizer.zero_grad()
        for _ in range(repeats):
            table.sort()
        values = inputs
        for layer in layers:
            values = layer(values).relu()
        values.mean().backward()
        optimizer.step()

    return step


def speedups(steps: list[Callable[[], None]], rounds: int) -> list[float]:
    """Of the other steps over the first."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, own in zip(steps, times, strict=True):
            step()
            began = perf_counter()
            step()
            own.append(perf_counter() - began)
    return [median(a / b for a, b in zip(times[0], own, strict=True)) for own in times[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    for name in MODELS:
        step = training(name)
        with dl.record() as recording:
            for _ in range(3 * rounds):
                step()
        cases = {
            f"sort {REPEATS} times as long": {"faster": {"aten::sort": 1 / REPEATS}},
            "batch doubled": {"batch_scale": 2},
        }
        real = speedups([step, training(name, repeats=REPEATS), training(name, 2)], rounds)
        for (title, options), truth in zip(cases.items(), real, strict=True):
            ours = dl.simulate(recording.profile, **options).speedup
            print(
                f"{name}, {title}: the step grows {1 / ours:.2f}× simulated, "
                f"{1 / truth:.2f}× measured ({truth / ours - 1:+.1%})"
            )


if __name__ == "__main__":
    main()
