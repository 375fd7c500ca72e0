"""The scheduler's plans beside the width guideline and the usual settings, on simulated machines.

python -m benchmarks.scheduler_simulated

The graphs and their times on one thread are real. How an operator scales is made up: its work is
shared out perfectly, and each thread adds 1 µs. Pools with more threads than there are cores
slow down in proportion. Every setting gets the same list scheduler, and the usual ones no tuning.
"""

import contextlib
import io
import statistics
from collections import defaultdict
from dataclasses import replace

import torch

import dlprof_jupyter as dl
from benchmarks.scheduler_models import CASES
from benchmarks.simulated_machines import MACHINES
from dlprof_jupyter.scheduler import policy
from dlprof_jupyter.scheduler.planning import TimedOperator, plan
from dlprof_jupyter.scheduler.policy import IN_NATIVE_CODE, Variant
from dlprof_jupyter.scheduler.report import schedules
from dlprof_jupyter.threads.guideline import recommendations
from dlprof_jupyter.threads.settings import scheduler_activity

_MS_PER_THREAD, _LEAST_MS_PER_THREAD = 0.001, 0.005


def timed_graphs(name: str, batch: int) -> tuple[list[list[TimedOperator]], float]:
    """Forward and backward, and the model's width."""
    torch.compiler.reset()
    model, inputs = CASES[name].build(batch)
    with contextlib.redirect_stdout(io.StringIO()):
        width = dl.graph_width(model, *inputs)
    scheduled, is_learning = torch.compile(model, backend="dlprof"), True
    while is_learning:
        scheduled(*inputs).sum().backward()
        model.zero_grad()
        is_learning = scheduler_activity.is_learning()
    return [one.operators for one in schedules.latest[-1].passes], width


def scaled(operator: TimedOperator, threads: int) -> float:
    # Like torch, a tiny operator stays on its thread.
    if (alone := operator.times[1]) < 2 * _LEAST_MS_PER_THREAD:
        return alone
    return alone / threads + _MS_PER_THREAD * (threads - 1)


def tuned_ms(graphs, machine) -> float:
    cores = machine.usable
    counts = policy.thread_ladder(cores)
    known = [[replace(o, times={n: scaled(o, n) for n in counts}) for o in g] for g in graphs]
    return min(
        sum(plan(graph, variant, cores, IN_NATIVE_CODE).total_ms for graph in known)
        for variant in policy.variants(cores, None, machine, IN_NATIVE_CODE.most_pools)
    )


def fixed_ms(graphs, machine, pools: int, threads: int, width: float) -> float:
    crowding = max(1, min(pools, width) * threads / machine.usable)
    known = [[replace(o, times={1: scaled(o, threads) * crowding}) for o in g] for g in graphs]
    return sum(plan(g, Variant(pools, 1, False), pools, IN_NATIVE_CODE).total_ms for g in known)


if __name__ == "__main__":
    gains = defaultdict(lambda: defaultdict(list))
    for name, case in CASES.items():
        for batch in case.batches * case.wide:
            graphs, width = timed_graphs(name, batch)
            for title, machine in MACHINES.items():
                ours = tuned_ms(graphs, machine)
                for source, pools, threads in recommendations(width, machine):
                    # Eager PyTorch has its inter-op pools, but gives them nothing to do.
                    pools = 1 if source.startswith("PyTorch") else pools
                    theirs = fixed_ms(graphs, machine, pools, threads, width)
                    gains[title][source].append(theirs / ours)
    for title, by_source in gains.items():
        means = (f"{name} {statistics.geometric_mean(one):.2f}x" for name, one in by_source.items())
        print(f"{title}: over {', '.join(means)}")
