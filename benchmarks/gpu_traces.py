"""Step times rebuilt from GPU traces: `python -m benchmarks.gpu_traces FOLDER`. Nothing is timed.

Every step is played in turn, and a trace's error is the mean of its steps' absolute errors. With
its own host times a step should come out as it ran; that tests the graph, and predicts nothing.
Shared overheads are pooled from the other traces only, leaving out those from before torch 1.10,
whose profiler cost several times as much for each event.
"""

import argparse
import math
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import pandas as pd

import dlprof_jupyter as dl
from dlprof_jupyter.simulation.engine import play
from dlprof_jupyter.simulation.kernel_models import KernelModels
from dlprof_jupyter.simulation.overheads import Overheads, overheads_of, pooled, with_overheads
from dlprof_jupyter.simulation.recorded import RecordedSteps
from dlprof_jupyter.simulation.simulating import changed, kernel_sum
from dlprof_jupyter.simulation.tasks import Program

FEWEST_KERNELS = 10


Traces = dict[str, list[RecordedSteps]]


def read(folder: Path) -> tuple[Traces, dict[str, str]]:
    """Each step of each trace, and why some traces are left out."""
    jobs = defaultdict(list)
    for path in sorted(folder.glob("*.trace.json*")):
        jobs[re.sub(r"(-rank\d+)?\.pt\.trace.*", "", path.name)].append(path)
    traces, refused = {}, {}
    for name, paths in jobs.items():
        try:
            profile = dl.load(paths)
            traces[name] = [RecordedSteps(profile, one) for one in RecordedSteps(profile).numbers]
        except dl.DlprofError as error:
            refused[name] = str(error)
    return traces, refused


def has_kernels(steps: RecordedSteps) -> bool:
    kernels = sum(task.kind == "kernel" for task in steps.runs[0][-1])
    return kernels >= FEWEST_KERNELS and not steps.is_whole_trace


def is_from_old_profiler(steps: RecordedSteps) -> bool:
    """Since torch 1.10 a backward node lies inside an event of autograd's engine."""
    outermost = {task.path[0] for task in steps.runs[0][-1] if task.path}
    return "torch::autograd::AccumulateGrad" in outermost


def kernel_error(measured: Program, modelled: Program) -> float:
    """The mean over the kernels that were modelled, weighted by their time."""
    pairs = [(a.ms, b.ms) for a, b in zip(measured, modelled, strict=True) if a.ms != b.ms]
    return 100 * sum(abs(a - b) for a, b in pairs) / (sum(a for a, _ in pairs) or math.nan)


def errors_of(trace: list[RecordedSteps], shared: Overheads) -> dict[str, float]:
    errors = defaultdict(list)
    for steps in trace:
        runs, models = steps.runs, KernelModels(steps.every_program())
        predictions = {"own times": play(runs).step_ms}
        if has_kernels(steps):
            modelled = changed(runs, lambda program, models=models: models.modelled(program)[0])
            predictions |= {
                "modelled": play(modelled).step_ms,
                "shared": play(changed(runs, with_overheads, shared), 0).step_ms,
                "kernel sum": max(kernel_sum(run[-1]) for run in runs),
            }
            errors["kernel error"].append(kernel_error(runs[0][-1], modelled[0][-1]))
        for name, predicted in predictions.items():
            errors[name].append(100 * abs(predicted / steps.measured_ms - 1))
    return {name: fmean(values) for name, values in errors.items()}


def evaluate(traces: Traces) -> tuple[pd.DataFrame, Overheads]:
    own = {
        name: overheads_of(run[-1] for steps in trace for run in steps.runs)
        for name, trace in traces.items()
        if has_kernels(trace[0]) and not is_from_old_profiler(trace[0])
    }
    rows = {
        name: errors_of(trace, pooled(one for other, one in own.items() if other != name))
        for name, trace in traces.items()
    }
    table = pd.DataFrame.from_dict(rows, orient="index")
    return pd.concat([table, table.agg(["mean", "max"])]), pooled(own.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    traces, refused = read(parser.parse_args().folder)
    table, shared = evaluate(traces)
    print("Error of the step time, in percent")
    print(table.to_string(float_format="{:.1f}".format, na_rep=""))
    print("\nPooled overheads (ms):", {name: round(ms, 4) for name, ms in shared.items()})
    for name, reason in refused.items():
        print(f"Not played, {name}: {reason}")


if __name__ == "__main__":
    main()
