"""Step times rebuilt from GPU traces: `python -m benchmarks.gpu_traces FOLDER`. Nothing is timed.

Every step is predicted in turn, and a trace's error is the mean of its steps' absolute errors.
Shared overheads are pooled from the other traces only, leaving out those from before torch 1.10,
whose profiler cost several times as much for each event.
"""

import argparse
import math
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean, geometric_mean

import pandas as pd

import dlprof_jupyter as dl
from dlprof_jupyter.simulation.engine import play
from dlprof_jupyter.simulation.kernel_models import KernelModels
from dlprof_jupyter.simulation.overheads import Overheads, overheads_of, pooled
from dlprof_jupyter.simulation.recorded import RecordedSteps
from dlprof_jupyter.simulation.simulating import kernel_sum
from dlprof_jupyter.simulation.tasks import Program

FEWEST_KERNELS = 10


def read(folder: Path) -> tuple[dict[str, RecordedSteps], dict[str, str]]:
    """The traces that can be predicted, and why the others cannot."""
    jobs = defaultdict(list)
    for path in sorted(folder.glob("*.trace.json*")):
        jobs[re.sub(r"(-rank\d+)?\.pt\.trace.*", "", path.name)].append(path)
    traces, refused = {}, {}
    for name, paths in jobs.items():
        try:
            steps = RecordedSteps(dl.load(paths))
        except dl.DlprofError as error:
            refused[name] = str(error)
            continue
        kernels = sum(task.kind == "kernel" for task in steps.programs[steps.chosen][0])
        if not steps.on_gpu:
            refused[name] = "It is not a GPU trace."
        elif kernels < FEWEST_KERNELS:
            refused[name] = f"Its step launches only {kernels}; the rest of its time is unrecorded."
        else:
            traces[name] = steps
    return traces, refused


def is_from_old_profiler(steps: RecordedSteps) -> bool:
    """Since torch 1.10 a backward node lies inside an event of autograd's engine."""
    outermost = {task.path[0] for task in steps.programs[steps.chosen][0] if task.path}
    return "torch::autograd::AccumulateGrad" in outermost


def kernel_error(measured: Program, modelled: Program) -> float:
    """The mean over the kernels that were modelled, weighted by their time."""
    pairs = [(a.ms, b.ms) for a, b in zip(measured, modelled, strict=True) if a.ms != b.ms]
    return 100 * sum(abs(a - b) for a, b in pairs) / (sum(a for a, _ in pairs) or math.nan)


def errors_of(steps: RecordedSteps, shared: Overheads) -> dict[str, float]:
    models, errors, shares = KernelModels(steps.every_program()), defaultdict(list), []
    for number, measured in steps.measured_ms.items():
        ready = steps.held_out(number, None if steps.others(number) else shared)
        modelled = [models.modelled(program) for program in ready]
        shares.append(modelled[0][1])
        predictions = {
            "simulated": play(ready).step_ms,
            "kernel sum": max(map(kernel_sum, ready)),
            "modelled": play([program for program, _ in modelled]).step_ms,
            "modelled sum": max(kernel_sum(program) for program, _ in modelled),
            "all shared": play(steps.held_out(number, shared)).step_ms,
        }
        for name, predicted in predictions.items():
            errors[name].append(100 * abs(predicted / measured - 1))
    return {
        **{name: fmean(values) for name, values in errors.items()},
        "share modelled": 100 * fmean(shares),
        "kernel error": kernel_error(ready[0], modelled[0][0]),
        "steps": len(steps.numbers),
        "ms": fmean(steps.measured_ms.values()),
    }


def evaluate(traces: dict[str, RecordedSteps]) -> tuple[pd.DataFrame, Overheads]:
    own = {
        name: overheads_of(list(steps.every_program()))
        for name, steps in traces.items()
        if not is_from_old_profiler(steps)
    }
    rows = {
        name: errors_of(steps, pooled(one for other, one in own.items() if other != name))
        for name, steps in traces.items()
    }
    table = pd.DataFrame.from_dict(rows, orient="index")
    errors = table.iloc[:, :5].copy()
    table.loc["geometric mean"] = errors.apply(geometric_mean)
    table.loc["mean"] = errors.mean()
    return table, pooled(own.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    traces, refused = read(parser.parse_args().folder)
    table, shared = evaluate(traces)
    print("Error of the step time, in percent")
    print(table.to_string(float_format="{:.1f}".format, na_rep=""))
    print("\nPooled overheads (ms):", {name: round(ms, 4) for name, ms in shared.general.items()})
    for name, steps in traces.items():
        if len(times := steps.rank_ms) > 1:
            print(f"{name} is held to the median of ranks at {min(times)} to {max(times)} ms")
    for name, reason in refused.items():
        print(f"Not predicted, {name}: {reason}")


if __name__ == "__main__":
    main()
