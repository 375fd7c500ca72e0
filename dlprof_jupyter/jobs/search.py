"""From a function or a cell to proved remedies for each of its models."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from dlprof_jupyter.base.errors import ArgumentError, TrialError
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.jobs.confirming import JobRace, Plans, attempts, choices_of, keeping
from dlprof_jupyter.jobs.scouting import JobSeen, ModelSeen, Scout
from dlprof_jupyter.optimization.earlier_searches import EarlierSearch
from dlprof_jupyter.optimization.equivalence import EXACT
from dlprof_jupyter.optimization.judge import Judge, judging
from dlprof_jupyter.optimization.outcomes import BatchSizes, JobProof, Outcome, SearchResult, Trial
from dlprof_jupyter.optimization.remedy import Choice, NotApplicable, Remedy, Stage
from dlprof_jupyter.optimization.request import Request
from dlprof_jupyter.optimization.runner import NotOneStep, Runner
from dlprof_jupyter.optimization.search import RemedySearch
from dlprof_jupyter.optimization.step_search import Show, pool_like_the_caller, search_step
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.trials.copying import Snapshot, snapshot_of
from dlprof_jupyter.trials.pool import Hosted
from dlprof_jupyter.trials.scratch import scratch_folder

# Shares of the budget.
_SCOUTING, _ON_THE_JOB, _MOST_FOR_PROOF, _STAND_IN_STEP = 0.15, 0.1, 0.3, 1 / 250
_ON_BATCH_SIZES = 0.04
_LEAST_SHARE_OF_JOB = 0.03
_SECONDS_TO_START, _LONGEST_STAND_IN_SECONDS = 25, 0.7


@dataclass
class Searched:
    searches: list[tuple[Subject, SearchResult]] = field(default_factory=list)
    proof: JobProof | None = None
    is_job: bool = False
    """Otherwise the function is one step, and its search has its own proof."""
    batch_sizes: BatchSizes | None = None


def search(
    function: Callable[[], Any], given: Subject | None, request: Request, show: Show
) -> Searched:
    deadline = Deadline(request.budget)
    if given:
        given.check()
        given.check_not_compiled()
        with suppress(NotOneStep):
            return Searched([(given, search_step(given, request, deadline, show, True))])
    parts: list[Any] = []
    with snapshot_of(function, given and given.model, found=parts) as snapshot:
        models = [given.model] if given else outermost_models(parts)
        positions = [n for n, part in enumerate(parts) if any(part is one for one in models)]
        return _JobSearch(function, parts, snapshot, request, deadline, show).run(positions)


def outermost_models(parts: Sequence[Any]) -> list[nn.Module]:
    modules = [part for part in parts if isinstance(part, nn.Module)]
    inner = {id(child) for module in modules for child in module.children()}
    outer = (module for module in modules if id(module) not in inner)
    return [module for module in outer if next(module.parameters(), None) is not None]


@dataclass
class _JobSearch:
    job: Callable[[], Any]
    parts: Sequence[Any]
    snapshot: Snapshot
    request: Request
    deadline: Deadline
    show: Show

    def run(self, positions: Sequence[int]) -> Searched:
        self.show("the job's first steps", ())
        with scratch_folder() as folder:
            with pool_like_the_caller(self.deadline) as pool:
                scout = pool.host(partial(Scout, self.snapshot, positions))
                seen = self._looked(scout)
                models, step = self._worth_a_search(seen), self._as_one_step(seen)
                step = step if step and scout.call(Scout.runs_again) else None
                stand_ins = [self._stand_in(scout, one, folder) for one in models if not step]
                outside = {
                    remedy: scout.call(Scout.settings_for, remedy, models[0].position)
                    for remedy in self.request.remedies
                    if remedy.looks_into_step
                }
                sizes = self._batch_sizes(scout, models[0])
            if step:
                found = search_step(step, self.request, self.deadline, self.show, False)
                return Searched([(step, found)], batch_sizes=sizes)
            race = JobRace(self.snapshot, seen, self.request.quality is not None)
            around = self._search_outside(race, models[0].position, outside)
            winners = self._search_each(seen, models, stand_ins)
        winners[models[0].position] = _joined(around, winners[models[0].position])
        return replace(self._proved(race, winners), batch_sizes=sizes)

    def _looked(self, scout: Hosted[Scout]) -> JobSeen:
        try:
            return scout.call(Scout.look, _SCOUTING * self.request.budget)
        except TrialError as error:
            advice = "" if self.deadline.left else " Raise budget."
            raise TrialError(f"The copy of the job did not run. {error}{advice}") from error

    def _batch_sizes(self, scout: Hosted[Scout], model: ModelSeen) -> BatchSizes | None:
        if len(self.request.remedies) == 1:
            return None
        self.show("other batch sizes", ())
        try:
            seconds = _ON_BATCH_SIZES * self.request.budget
            return scout.call(Scout.batch_sizes, model.position, seconds)
        except TrialError:
            # A large batch may have run out of memory, which says nothing about the remedies.
            return None

    def _stand_in(
        self, scout: Hosted[Scout], model: ModelSeen, folder: Path
    ) -> tuple[Snapshot, float]:
        longest = min(_LONGEST_STAND_IN_SECONDS, _STAND_IN_STEP * self.request.budget)
        copy, steps = scout.call(Scout.stand_in, model.position, longest)
        return copy.moved_to(folder / f"{model.position}.pt"), steps

    def _search_outside(
        self, race: JobRace, position: int, planned: dict[Remedy, Any]
    ) -> SearchResult:
        """A stand-in has only the model's calls, so a remedy for the loss is raced on the job."""
        found = SearchResult({}, {}, None, [], str(EXACT))
        for remedy, settings in planned.items():
            if isinstance(settings, NotApplicable):
                trial = Trial((remedy.name,), (), Outcome.NOT_APPLICABLE, None, str(settings))
            else:
                self.show(remedy.name, found.trials)
                artifact = Choice.of(remedy, self._subject(position), settings).artifact
                alone = found._replace(
                    plan={remedy.name: settings}, artifacts={remedy.name: artifact}
                )
                trial, proof = race.trial({position: alone}, self.deadline.share(_ON_THE_JOB))
                if proof:
                    found.plan.update(alone.plan)
                    found.artifacts.update(alone.artifacts)
            found.trials.append(trial)
        return found

    def _worth_a_search(self, seen: JobSeen) -> list[ModelSeen]:
        if not seen.models:
            raise ArgumentError(
                "The job called no model that was there before it began, so there is nothing to "
                "put remedies on. If it makes or loads its model, do that beforehand. If it has "
                "run to its end already, as a trainer may have, make that anew."
            )
        least = _LEAST_SHARE_OF_JOB * sum(model.seconds for model in seen.models)
        models = [model for model in seen.models if model.seconds >= least]
        for model in models:
            self._subject(model.position).check_not_compiled()
        return models

    def _as_one_step(self, seen: JobSeen) -> Subject | None:
        """Raced as it stands, a step also has its loss and all else that it does searched."""
        model = seen.models[0]
        is_one = seen.has_ended and model.rounds == 1 and seen.places == [(model.position, "")]
        if not is_one or None in model.optimizers:
            return None
        optimizer = next((self.parts[n] for n in model.optimizers if n is not None), None)
        return Subject(self.job, self.parts[model.position], optimizer)

    def _search_each(
        self, seen: JobSeen, models: list[ModelSeen], stand_ins: list[tuple[Snapshot, float]]
    ) -> dict[int, SearchResult]:
        results: dict[int, SearchResult] = {}
        for_proof = min(self.deadline.left, self._proof_seconds(seen))
        whole = self.deadline.within(self.deadline.left - for_proof)
        done = 1 if seen.has_ended else seen.share_done
        with ExitStack() as stack:
            pool = stack.enter_context(pool_like_the_caller(self.deadline))
            users_own = [self.parts[model.position] for model in models]
            judge = stack.enter_context(judging(self.request, users_own, pool))
            for place, (model, (copy, steps)) in enumerate(zip(models, stand_ins, strict=True)):
                # A small model needs nearly as long for its trials as a large one.
                weights = [math.sqrt(one.seconds) for one in models[place:]]
                deadline = whole.share(weights[0] / sum(weights))
                ahead = steps / done if done else math.inf
                in_force = [
                    c for one in results.values() for c in choices_of(one) if _is_for_all(c.remedy)
                ]
                is_free = model is models[-1] and not any(one.plan for one in results.values())
                searcher = partial(
                    RemedySearch,
                    deadline=deadline,
                    allowed=self.request.allowed,
                    show=self.show,
                    steps_ahead=ahead,
                    callers_proof=for_proof if is_free else 0,
                )
                found = self._search(model, copy, searcher, judge, in_force, not results)
                results[model.position] = found
                if judge:
                    judge.go_on_to_next_model(choices_of(found))
        return results

    def _search(
        self,
        model: ModelSeen,
        stand_in: Snapshot,
        searcher: Callable[[Runner], RemedySearch],
        judge: Judge | None,
        in_force: list[Choice],
        is_first: bool,
    ) -> SearchResult:
        request = self.request
        remedies = [one for one in request.remedies if not one.looks_into_step]
        remedies = [one for one in remedies if is_first or not _is_for_all(one)]
        earlier = EarlierSearch(self.parts[model.position], model.first_kind, request)
        with pool_like_the_caller(self.deadline) as pool:
            runner = Runner(pool, stand_in, judge, in_force=in_force)
            earlier.replace(found := searcher(runner).run(remedies, earlier.found))
        return found

    def _proved(self, race: JobRace, winners: Plans) -> Searched:
        proof, kept = None, {}
        last_races: list[Trial] = []
        for plans in attempts(winners):
            if proof or (last_races and self.deadline.left < self._proof_seconds(race.seen) / 2):
                break
            so_far = [trial for found in winners.values() for trial in found.trials]
            self.show("the winners on the job itself", so_far)
            seconds = min(self.deadline.left, _MOST_FOR_PROOF * self.request.budget)
            trial, proof = race.trial(plans, self.deadline.within(seconds))
            kept = plans if proof else {}
            outcome = Outcome.CONFIRMED if proof else Outcome.NOT_CONFIRMED
            last_races.append(trial._replace(outcome=outcome))
        searches = []
        for place, (position, found) in enumerate(winners.items(), 1):
            final = kept.get(position) or keeping(found, lambda _: False)
            trials = [*found.trials, *(last_races if place == len(winners) else ())]
            searches.append((self._subject(position), final._replace(trials=trials)))
        return Searched(searches, proof, is_job=True)

    def _proof_seconds(self, seen: JobSeen) -> float:
        first_steps = sum(seen.spans[: seen.warm_from])
        needed = _SECONDS_TO_START + first_steps + 2 * sum(seen.spans)
        return min(_MOST_FOR_PROOF * self.request.budget, needed if seen.has_ended else math.inf)

    def _subject(self, position: int) -> Subject:
        return Subject(self.job, self.parts[position], None)


def _joined(around: SearchResult, found: SearchResult) -> SearchResult:
    return found._replace(
        plan=around.plan | found.plan,
        artifacts=around.artifacts | found.artifacts,
        trials=around.trials + found.trials,
        unrounded=found.unrounded and _joined(around, found.unrounded),
    )


def _is_for_all(remedy: Remedy) -> bool:
    return remedy.stage is Stage.PROCESS or remedy.acts_on_process
