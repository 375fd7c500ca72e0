"""`dl.tune`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from dlprof_jupyter.base.errors import ArgumentError, TrialError
from dlprof_jupyter.base.progress import Deadline, announce, checked_budget, progress_bar
from dlprof_jupyter.machine.topology import Topology, read_topology
from dlprof_jupyter.threads import process_options, replica
from dlprof_jupyter.threads import settings as threads
from dlprof_jupyter.threads.bench import Bench
from dlprof_jupyter.threads.climbing import Search, seeds
from dlprof_jupyter.threads.guideline import recommendations
from dlprof_jupyter.threads.report import (
    OBJECTIVES,
    ProcessFindings,
    ProcessOption,
    Setting,
    TimedSetting,
    TuningReport,
    tunings,
)
from dlprof_jupyter.trials.copying import snapshot_of
from dlprof_jupyter.trials.timing import Timer

DEFAULT_BUDGET = 40
_THREADS_SHARE = 0.6
_BLOCKS_FOR_AN_INTERVAL = 4
# Warming up, the width, two settings and the shortest duel; and what gives a fair search.
_FEWEST_RUNS, _ENOUGH_RUNS = 13, 40


def tune(
    step: Callable[[], Any], *, budget: float = DEFAULT_BUDGET, objective: str = "time"
) -> TuningReport:
    """Finds the best thread setting for `step` by timing a copy of it. Changes nothing.

    `objective` is "time" for one process, or for serving with replicas "p50", "p99" or
    "throughput".
    """
    deadline = Deadline(checked_budget(budget))
    if not isinstance(objective, str) or objective not in OBJECTIVES:
        raise ArgumentError(f"objective must be one of {', '.join(OBJECTIVES)}, not {objective!r}.")
    topology = read_topology()
    with snapshot_of(step) as snapshot:
        announce(
            f"Running a copy of the code many times in worker processes, for up to about "
            f"{deadline.seconds:g} s. Your variables and files stay as they are."
        )
        with progress_bar("Tuning", deadline.seconds) as bar:

            def show_progress() -> None:
                bar.update(min(deadline.used, deadline.seconds) - bar.n)

            new_bench = partial(Bench, snapshot, objective, topology, deadline, show_progress)
            with new_bench() as bench:
                report = _search(bench, new_bench, objective, topology, deadline)
    tunings.publish(report)
    return report


def _search(
    bench: Bench,
    new_bench: Callable[..., Bench],
    objective: str,
    topology: Topology,
    deadline: Deadline,
) -> TuningReport:
    current = Setting(torch.get_num_threads(), threads.requested.pools)
    worker = bench.first_worker(current)
    _check_that_it_fits(worker.call(replica.warm_step_ms) / 1000, deadline)
    facts = worker.call(replica.facts)
    bench.start_replicas(current)
    start_up = deadline.used
    for_threads = deadline.share(_THREADS_SHARE if deadline.left > 5 * start_up else 1)
    search = Search(bench.measure, for_threads)
    start = seeds(current, facts.width, topology, facts.scheduled)
    challenger, speedup = search.run(start, topology.hardware_threads)
    for setting in list(search.samples) * _BLOCKS_FOR_AN_INTERVAL:
        if for_threads.left and len(search.samples[setting]) < _BLOCKS_FOR_AN_INTERVAL:
            search.sample(setting)
    if bench.was_learning:
        speedup = None
    trials = {
        one: TimedSetting(
            *one, bench.replicas(one), *search.estimate(one), len(search.samples[one])
        )
        for one in sorted(search.samples, key=lambda one: (one.inter or 0, one.intra))
    }

    best = challenger if speedup and speedup.wins else current
    advice = recommendations(facts.width, topology)
    pools = {advice[0].pools, min(math.ceil(facts.width), topology.usable), 1, 2}
    options = process_options.options_here(
        sorted(pools - {torch.get_num_interop_threads()}) if facts.forks else [],
        may_bind=objective == "time" and topology.usable == len(topology.cores),
    )
    if best.cores == 1 and not facts.forks:
        # A lone thread waits for no other, and has no team to bind.
        options = [one for one in options if one.group == "allocator"]
    process = ProcessFindings([(option.name, math.nan) for option in options])
    if options and deadline.left > 2 * start_up:
        bench.is_shared = True
        baseline, started = partial(bench.measure, best), partial(_started, new_bench, best)
        baseline()
        process = process_options.try_options(options, baseline, started, deadline)
    return TuningReport(
        facts.width,
        advice,
        objective,
        list(trials.values()),
        trials[current],
        trials[challenger] if challenger != current else None,
        speedup,
        process,
        list(_notes(bench, objective, topology)),
    )


def _check_that_it_fits(step_seconds: float, deadline: Deadline) -> None:
    if step_seconds * _FEWEST_RUNS > max(deadline.seconds, _FEWEST_RUNS / 4):
        raise ArgumentError(
            f"One run takes {step_seconds:.2g} s, so a budget of {deadline.seconds:g} s cannot "
            "compare two settings. Tune one step rather than a whole loop, or raise the budget "
            f"to about {math.ceil(step_seconds * _ENOUGH_RUNS)} s."
        )


@contextmanager
def _started(
    new_bench: Callable[..., Bench], setting: Setting, option: ProcessOption | None
) -> Iterator[Timer]:
    with new_bench(option) as bench:
        bench.is_shared = True
        worker = bench.first_worker(setting)
        preloads = process_options.preloads_of(option) if option else []
        if preloads and not worker.call(replica.has_loaded, preloads):
            raise TrialError(f"{', '.join(preloads)} could not be preloaded.")
        yield partial(bench.measure, setting)


def _notes(bench: Bench, objective: str, topology: Topology) -> Iterator[str]:
    if bench.was_learning:
        yield "The budget ended while the scheduler was learning, so some times are too high."
    if objective == "p99" and bench.fewest_steps < 100:
        yield (
            f"Some blocks held only {bench.fewest_steps} steps, so their 99th percentile is "
            "close to their slowest step, and may be below the true one."
        )
    if objective != "time" and bench.most_replicas < topology.usable:
        yield f"Free memory limited the replicas to {bench.most_replicas}."
