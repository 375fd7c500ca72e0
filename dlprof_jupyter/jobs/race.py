"""`dl.race`: times the user's own variants of a job against the first, on copies."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from dlprof_jupyter.base.errors import ArgumentError, TrialError
from dlprof_jupyter.base.progress import Deadline, announce, checked_budget, progress_bar
from dlprof_jupyter.jobs.race_report import Entrant, RaceReport, races
from dlprof_jupyter.jobs.returned import Returned, difference_of, returned
from dlprof_jupyter.optimization.step_search import pool_like_the_caller
from dlprof_jupyter.threads import openmp
from dlprof_jupyter.torch_compat.compiling import has_compiled
from dlprof_jupyter.trials.copying import Snapshot, snapshot_of
from dlprof_jupyter.trials.pool import Hosted
from dlprof_jupyter.trials.quality import check_quality, lowest_kept, score_of
from dlprof_jupyter.trials.timing import Speedup, block_ms, move_to_first_core, sample, speedup_of

_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS, _PRECISION, _RISK = 3, 6, 45, 1.02, 0.05
_SPENT = 3
# A round that has begun is finished, unless it takes this many times the first runs.
_PATIENCE = 10


class FirstRun(NamedTuple):
    returned: Returned
    quality: float | None


class Variant:
    """In a worker."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._is_spent_by_a_run = snapshot, False

    def first_runs(self) -> FirstRun:
        function, quality = self._snapshot.restore()
        started = time.perf_counter()
        value = function()
        first_ms = 1e3 * (time.perf_counter() - started)
        run = FirstRun(returned(value), None if quality is None else score_of(quality, value))
        second_ms = math.nan
        with suppress(Exception):
            (second_ms,) = sample(function)
        self._function = function
        # A finished trainer, a spent iterator or a filled cache would otherwise be timed idle.
        if not (first_ms < _SPENT * second_ms or has_compiled()) or math.isnan(second_ms):
            self._is_spent_by_a_run = True
            fresh_ms = min(self.ms(), self.ms())
            self._is_spent_by_a_run = not fresh_ms < _SPENT * second_ms + 1
        return run

    def ms(self) -> float:
        if self._is_spent_by_a_run:
            del self._function
            gc.collect()
            self._function, _ = self._snapshot.restore()
            move_to_first_core()
        ms = sample(self._function)[0] if self._is_spent_by_a_run else block_ms(self._function)
        if runtime := openmp.runtime():
            # Its idle threads would spin on the cores that the next one is timed on.
            runtime.rest()
        return ms


def race(
    functions: Mapping[str, Callable[[], Any]],
    *,
    budget: float = 120,
    quality: Callable[..., float] | None = None,
    max_loss: float | None = None,
) -> RaceReport:
    """Time whole functions against the first, in turns, and compare what they return.

    Each runs on its own copy in a worker process. With `quality`, which scores what a function
    returned, one that loses more than `max_loss` of the first's score cannot win.
    """
    deadline = Deadline(checked_budget(budget))
    _check(functions)
    check_quality(quality, max_loss)
    announce(
        f"Running copies of the functions in worker processes, for about {budget:g} s at most."
    )
    with ExitStack() as stack:
        snapshots = {n: stack.enter_context(snapshot_of(f, quality)) for n, f in functions.items()}
        pool = stack.enter_context(pool_like_the_caller(deadline))
        bar = stack.enter_context(progress_bar("Racing", budget))
        variants = {name: pool.host(partial(Variant, one)) for name, one in snapshots.items()}
        field = _Field(variants, lambda: bar.update(min(deadline.used, budget) - bar.n))
        runs = field.on_each(list(variants), Variant.first_runs, max(budget, 60))
        timings = field.timings(deadline, 60 + _PATIENCE * deadline.used)
    first = runs[field.first]
    lowest = -math.inf if first.quality is None else lowest_kept(first.quality, max_loss)
    entrants = [
        _entrant(name, timings[name], runs[name], first, lowest)
        if name in timings
        else Entrant(name, None, math.nan, detail=field.failures[name])
        for name in functions
    ]
    races.publish(report := RaceReport(entrants))
    return report


def _check(functions: Any) -> None:
    if not isinstance(functions, Mapping) or len(functions) < 2:
        raise ArgumentError('Pass two or more functions by name, as in {"now": f, "sorted": g}.')
    for name, function in functions.items():
        if not isinstance(name, str) or not callable(function):
            raise ArgumentError(f"{name!r} must be a text that names a function with no arguments.")


class _Field:
    """The variants that are still in the race. Only the failure of the first ends it."""

    def __init__(self, variants: dict[str, Hosted[Variant]], on_run: Callable[[], object]) -> None:
        self._variants, self._on_run = variants, on_run
        self.first = next(iter(variants))
        self.failures: dict[str, str] = {}

    def on_each(self, names: list[str], method: Any, timeout: float) -> dict[str, Any]:
        results = {}
        for name in (name for name in names if name not in self.failures):
            try:
                results[name] = self._variants[name].call(method, timeout=timeout)
            except TrialError as error:
                if name == self.first:
                    advice = " Raise budget." if "without an answer" in str(error) else ""
                    raise TrialError(f"{name!r} did not run. {error}{advice}") from error
                self.failures[name] = str(error)[:400]
                self._variants[name].release(reuse_worker=False)
            self._on_run()
        return results

    def timings(self, deadline: Deadline, timeout: float) -> dict[str, Speedup]:
        names = list(self._variants)
        rounds: list[dict[str, float]] = []
        while True:
            began, turn = deadline.used, len(rounds) % len(names)
            rounds.append(self.on_each([*names[turn:], *names[:turn]], Variant.ms, timeout))
            rivals = {
                name: speedup_of([(one[self.first], one[name]) for one in rounds], _RISK)
                for name in names[1:]
                if name not in self.failures
            }
            is_precise = all(one.high / one.ratio <= _PRECISION for one in rivals.values())
            is_late = deadline.left < deadline.used - began or len(rounds) == _MOST_ROUNDS
            if len(rounds) >= (_FEWEST_ROUNDS if is_late else _USUAL_ROUNDS) and (
                is_late or is_precise
            ):
                ms = statistics.median(one[self.first] for one in rounds)
                return {self.first: Speedup(1, 1, 1, ms, ms, len(rounds)), **rivals}


def _entrant(name: str, timing: Speedup, run: FirstRun, first: FirstRun, lowest: float) -> Entrant:
    difference, detail = difference_of(first.returned, run.returned)
    keeps_quality = run.quality is None or run.quality >= lowest
    if not keeps_quality:
        detail = f"Its quality is under {lowest:.4g}, so it cannot win. {detail}".strip()
    return Entrant(name, timing, difference, run.quality, keeps_quality, detail)
