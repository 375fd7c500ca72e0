"""`dl.tune`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dlprof_jupyter.base.errors import ArgumentError, TrialError
from dlprof_jupyter.base.progress import Deadline, announce, checked_budget, progress_bar
from dlprof_jupyter.machine.affinity import BINDING_VARIABLES
from dlprof_jupyter.machine.topology import Topology, read_topology
from dlprof_jupyter.threads import process_options
from dlprof_jupyter.threads import settings as threads
from dlprof_jupyter.threads.climbing import ThreadSearch, seeds
from dlprof_jupyter.threads.guideline import recommendations
from dlprof_jupyter.threads.replicas import Replicas
from dlprof_jupyter.threads.report import (
    OBJECTIVES,
    ProcessFindings,
    ProcessOption,
    TimedSetting,
    TuningReport,
    tunings,
)
from dlprof_jupyter.threads.step_copy import StepCopy
from dlprof_jupyter.trials.candidate import Candidate, Threads
from dlprof_jupyter.trials.copying import Snapshot, snapshot_of
from dlprof_jupyter.trials.pool import Pool
from dlprof_jupyter.trials.timing import Timer, typical

DEFAULT_BUDGET = 40
_THREADS_SHARE = 0.6
_BLOCKS_FOR_AN_INTERVAL = 4
# Warming up, the width, two settings and the shortest race; and what gives a fair search.
_FEWEST_RUNS, _ENOUGH_RUNS = 13, 40
# A step that never ends is given up this long after the budget, which leaves time to compile.
_GRACE_SECONDS = 120


def tune(
    step: Callable[[], Any], *, budget: float = DEFAULT_BUDGET, objective: str = "time"
) -> TuningReport:
    """Finds the best thread setting for `step` by timing a copy of it. Changes nothing.

    `objective` is "time" for one process, or for serving with replicas "p50", "p99" or
    "throughput".
    """
    deadline = Deadline(checked_budget(budget))
    check_objective(objective)
    with snapshot_of(step) as snapshot:
        announce_tuning(deadline.seconds)
        return tune_copy(snapshot, deadline, objective)


def announce_tuning(budget: float) -> None:
    announce(
        f"Running a copy of the code many times in worker processes, for about {budget:g} s. "
        "Your variables and files stay as they are."
    )


def check_objective(objective: object) -> None:
    if not isinstance(objective, str) or objective not in OBJECTIVES:
        raise ArgumentError(f"objective must be one of {', '.join(OBJECTIVES)}, not {objective!r}.")


def fits(step_seconds: float, budget: float) -> bool:
    return step_seconds * _FEWEST_RUNS <= max(budget, _FEWEST_RUNS / 4)


def tune_copy(
    snapshot: Snapshot, deadline: Deadline, objective: str, notes: Sequence[str] = ()
) -> TuningReport:
    topology = read_topology()
    # Replicas get cores of their own, and OpenMP would bind each one's threads to the same few.
    unbound = {} if objective == "time" else dict.fromkeys(BINDING_VARIABLES)
    with (
        Pool(deadline, _GRACE_SECONDS, unbound) as pool,
        progress_bar("Tuning", deadline.seconds) as bar,
    ):

        def show_progress() -> None:
            bar.update(min(deadline.used, deadline.seconds) - bar.n)

        start = partial(Replicas, pool, snapshot, objective, topology, deadline, show_progress)
        report = _search(start, objective, topology, deadline)
    report.notes.extend(notes)
    tunings.publish(report)
    return report


def _search(
    start_replicas: Callable[[Candidate], Replicas],
    objective: str,
    topology: Topology,
    deadline: Deadline,
) -> TuningReport:
    current = Threads(torch.get_num_threads(), threads.requested.pools)
    as_it_is = Candidate(threads=current, torch_inter=torch.get_num_interop_threads())
    replicas = start_replicas(as_it_is)
    _check_that_it_fits(replicas.first.call(StepCopy.step_ms) / 1000, deadline)
    facts = replicas.first.call(StepCopy.facts)
    # As many as any setting needs, so that starting them is no part of the search's time.
    replicas.grow(replicas.count_for(current._replace(intra=1)))
    start_up = deadline.used
    for_threads = deadline.share(_THREADS_SHARE if deadline.left > 5 * start_up else 1)
    search = ThreadSearch(replicas.measure, for_threads)
    start = seeds(current, facts.width, topology, facts.scheduled)
    challenger, speedup = search.run(start, topology.hardware_threads)
    for setting in list(search.samples) * _BLOCKS_FOR_AN_INTERVAL:
        if for_threads.left and len(search.samples[setting]) < _BLOCKS_FOR_AN_INTERVAL:
            search.sample(setting)
    if replicas.was_learning:
        speedup = None
    trials = {
        one: TimedSetting(
            *one, replicas.count_for(one), *typical(search.samples[one]), len(search.samples[one])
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
        replicas.takes_turns = True
        baseline, started = (
            partial(replicas.measure, best),
            partial(_started, start_replicas, replace(as_it_is, threads=best)),
        )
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
        list(_notes(replicas, objective, topology)),
    )


def _check_that_it_fits(step_seconds: float, deadline: Deadline) -> None:
    if not fits(step_seconds, deadline.seconds):
        raise ArgumentError(
            f"One run takes {step_seconds:.2g} s, so a budget of {deadline.seconds:g} s cannot "
            "compare two settings. Tune one step rather than a whole loop, or raise the budget "
            f"to about {math.ceil(step_seconds * _ENOUGH_RUNS)} s."
        )


@contextmanager
def _started(
    start_replicas: Callable[[Candidate], Replicas], best: Candidate, option: ProcessOption | None
) -> Iterator[Timer]:
    if option:
        torch_inter = option.torch_inter or best.torch_inter
        best = replace(best, environment=option.environment, torch_inter=torch_inter)
    with start_replicas(best) as replicas:
        replicas.takes_turns = True
        preloads = process_options.preloads_of(option) if option else []
        if not replicas.first.call(StepCopy.has_loaded, preloads):
            raise TrialError(f"{', '.join(preloads)} could not be preloaded.")
        assert best.threads is not None
        yield partial(replicas.measure, best.threads)


def _notes(replicas: Replicas, objective: str, topology: Topology) -> Iterator[str]:
    if replicas.was_learning:
        yield "The budget ended while the scheduler was learning, so some times are too high."
    if objective == "p99" and replicas.fewest_steps < 100:
        yield (
            f"Some blocks held only {replicas.fewest_steps} steps, so their 99th percentile is "
            "close to their slowest step, and may be below the true one."
        )
    if objective != "time" and replicas.most < topology.usable:
        yield f"Free memory limited the replicas to {replicas.most}."
