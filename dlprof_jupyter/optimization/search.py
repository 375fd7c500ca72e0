"""Adds one remedy at a time to the best so far, then times the winner afresh."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from dlprof_jupyter.base.errors import ArgumentError, TrialError
from dlprof_jupyter.base.progress import Deadline, announce, checked_budget, progress_bar
from dlprof_jupyter.machine.allocator import KEEP_MEMORY, keeps_memory
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.equivalence import STEPS
from dlprof_jupyter.optimization.outcomes import Outcome, SearchResult, Trial
from dlprof_jupyter.optimization.remedy import Choice, NotApplicable, Remedy, Stage
from dlprof_jupyter.optimization.runner import DifferentResults, ReadyCopy, Runner, tolerance_of
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.torch_compat.compiling import is_compiled
from dlprof_jupyter.trials.copying import snapshot_of
from dlprof_jupyter.trials.pool import Pool
from dlprof_jupyter.trials.timing import Speedup, race

_RACE_STEPS, _PROOF_STEPS, _SHORTEST_RACE = 12, 12, 5.0
_FEWEST_RACE_STEPS = 6
_PROOF_PRECISION = 0.02
# About 4% at each look. The last race is what guards the claim.
_SEARCH_RISK = 0.3


def search_remedies(subject: Subject, budget: float, allow: Iterable[str]) -> SearchResult:
    subject.check()
    deadline, allowed = Deadline(checked_budget(budget)), _checked_allow(allow)
    if any(map(is_compiled, subject.model.modules())):
        raise ArgumentError("The model is compiled. Pass the plain one, or undo() first.")
    announce(f"Trying remedies on copies of the step, in worker processes, for up to {budget:g} s.")
    with (
        snapshot_of(*subject) as snapshot,
        Pool(deadline, environment=KEEP_MEMORY if keeps_memory() else {}) as pool,
        progress_bar("Optimizing", budget) as bar,
    ):

        def show(doing: str) -> None:
            bar.set_postfix_str(doing, refresh=False)
            bar.update(min(deadline.used, deadline.seconds) - bar.n)

        search = RemedySearch(Runner(pool, snapshot), deadline, allowed, show)
        return search.run(REMEDIES.values())


def _checked_allow(allow: Any) -> set[str]:
    names = [allow] if isinstance(allow, str) or not isinstance(allow, Iterable) else list(allow)
    known = [name for name, remedy in REMEDIES.items() if remedy.side_effect]
    if wrong := [name for name in names if name not in known]:
        raise ArgumentError(f"allow may name {', '.join(map(repr, known))}, not {wrong[0]!r}.")
    return set(names)


class RemedySearch:
    def __init__(
        self,
        runner: Runner,
        deadline: Deadline,
        allowed: Collection[str],
        show: Callable[[str], None],
    ) -> None:
        self._runner, self._allowed, self._show = runner, allowed, show
        self._trials: list[Trial] = []
        self._choices: dict[str, Choice] = {}
        self._original = self._best = runner.original()
        self._step_seconds = runner.step_seconds
        self._proof_seconds = min(
            deadline.left / 4, max(2 * _SHORTEST_RACE, _PROOF_STEPS * self._step_seconds)
        )
        self._deadline = deadline.within(deadline.left - self._proof_seconds)

    def run(self, remedies: Iterable[Remedy]) -> SearchResult:
        in_order = sorted(remedies, key=lambda remedy: remedy.stage.value)
        for remedy in (one for one in in_order if one.stage is not Stage.GRAPH):
            self._try_adding(remedy)
        self._give_second_chances(in_order)
        for remedy in (one for one in in_order if one.stage is Stage.GRAPH):
            self._try_adding(remedy)
        self._try_alone()
        proof = self._proof()
        kept = self._best.choices if proof and proof.wins else ()
        names = [one.remedy.name for one in kept]
        won = (t for t in self._trials if t.outcome is Outcome.KEPT and t.remedies[-1] in names)
        return SearchResult(
            plan={one.remedy.name: one.settings for one in kept},
            artifacts={one.remedy.name: one.artifact for one in kept},
            proof=proof,
            trials=self._trials,
            tolerance=str(tolerance_of(kept)),
            notes=[trial.detail for trial in won if trial.detail],
        )

    def _proof(self) -> Speedup | None:
        """The races that chose the winner flatter it, so the claim comes from one more."""
        best = self._best
        if not best.choices:
            return None
        self._show("the winner against the original")
        if not any(one.remedy.lasting_effect or one.remedy.taints_process for one in best.choices):
            self._runner.move_to_new_process(best)
        try:
            rounds = self._runner.rounds(self._original, best)
            proof = race(
                rounds, self._deadline.within(self._proof_seconds), precision=_PROOF_PRECISION
            )
        except TrialError as error:
            self._trials.append(Trial(best.names, (), Outcome.NOT_CONFIRMED, None, str(error)))
            return None
        outcome = Outcome.CONFIRMED if proof.wins else Outcome.NOT_CONFIRMED
        self._trials.append(Trial(best.names, (), outcome, proof))
        return proof

    def _try_adding(self, remedy: Remedy) -> None:
        if choice := self._planned(remedy):
            self._trial([choice])

    def _give_second_chances(self, remedies: Iterable[Remedy]) -> None:
        """Gains too small to show alone may show together, or beside a remedy that came later."""
        promising: list[Choice] = []
        for trial in self._trials:
            if trial.outcome is Outcome.UNCLEAR and trial.timing and trial.timing.ratio > 1:
                choice = self._choices[trial.remedies[-1]]
                others = (one.remedy for one in (*self._best.choices, *promising))
                # What cannot be undone has to win by itself.
                if not (
                    choice.remedy.lasting_effect or any(map(choice.remedy.conflicts_with, others))
                ):
                    promising.append(choice)
        if len(promising) > 1 and self._has_time():
            self._trial(promising)
        for remedy in remedies:
            if remedy.name not in self._best.names and {*remedy.helped_by} & {*self._best.names}:
                self._try_adding(remedy)

    def _try_alone(self) -> None:
        """With time to spare: what each remedy does by itself, which the findings quote."""
        spare = self._deadline.share(0.2)
        lasting = [one for one in self._best.choices if one.remedy.lasting_effect]
        on_top = {
            t.remedies[-1] for t in self._trials if t.timing and len(t.against) > len(lasting)
        }
        for name, choice in self._choices.items():
            if name not in on_top or choice.remedy.stage is Stage.GRAPH:
                continue
            if spare.left < self._race_seconds * len(on_top):
                return
            self._show(f"{name} alone")
            try:
                base = self._runner.prepare(lasting, spare) if lasting else self._original
                alone = self._runner.prepare([*lasting, choice], self._deadline)
                timing = self._race(base, alone, self._race_seconds / 2)
            except (TrialError, DifferentResults):
                return
            for copy in (base, alone):
                self._runner.dismiss(copy)
            outcome = Outcome.FASTER if timing.wins else _without_gain(timing)
            self._trials.append(Trial(alone.names, base.names, outcome, timing))

    def _planned(self, remedy: Remedy) -> Choice | None:
        self._show(remedy.name)
        try:
            # Finding that a remedy does not apply takes no time, so it is asked even at the end.
            settings = self._runner.settings_for(remedy, self._beside(remedy))
            if not remedy.needs_consent(settings) or remedy.name in self._allowed:
                self._choices[remedy.name] = self._runner.choice_of(remedy, settings)
                return self._choices[remedy.name]
            advice = f'{remedy.side_effect} To try it, pass allow=("{remedy.name}",).'
            trial = Trial((remedy.name,), (), Outcome.NOT_ALLOWED, None, advice)
        except NotApplicable as reason:
            trial = Trial((remedy.name,), (), Outcome.NOT_APPLICABLE, None, str(reason))
        except TrialError as error:
            trial = self._failure((remedy.name,), error)
        if trial not in self._trials:
            self._trials.append(trial)
        return None

    def _beside(self, *remedies: Remedy) -> list[Choice]:
        """Those kept so far that can act together with these."""
        return [c for c in self._best.choices if not any(map(c.remedy.conflicts_with, remedies))]

    def _trial(self, added: Sequence[Choice]) -> None:
        choices = [*self._beside(*(one.remedy for one in added)), *added]
        names, best = tuple(one.remedy.name for one in choices), self._best
        if not self._has_time():
            self._trials.append(Trial(names, best.names, Outcome.OUT_OF_TIME))
            return
        try:
            rival = self._runner.prepare(choices, self._deadline)
            try:
                timing = self._race(best, rival, self._race_seconds)
                sides = ((best, timing.baseline_ms), (rival, timing.candidate_ms))
                cost = added[-1].remedy.cost(*(self._runner.footprint(*side) for side in sides))
            except TrialError:
                self._runner.dismiss(rival)
                raise
        except DifferentResults as words:
            self._trials.append(Trial(names, best.names, Outcome.DIFFERENT, None, str(words)))
        except TrialError as error:
            self._trials.append(self._failure(names, error))
        else:
            outcome = Outcome.KEPT if timing.wins else _without_gain(timing)
            self._trials.append(Trial(names, best.names, outcome, timing, cost))
            self._runner.dismiss(best if timing.wins else rival)
            if timing.wins:
                self._best, self._step_seconds = rival, timing.candidate_ms / 1e3

    def _race(self, best: ReadyCopy, rival: ReadyCopy, seconds: float) -> Speedup:
        rounds = self._runner.rounds(best, rival)
        limit = self._deadline.within(min(seconds, self._deadline.left))
        return race(rounds, limit, risk=_SEARCH_RISK)

    def _failure(self, names: tuple[str, ...], error: TrialError) -> Trial:
        if not self._has_time():
            return Trial(names, self._best.names, Outcome.OUT_OF_TIME)
        return Trial(names, self._best.names, Outcome.FAILED, None, str(error)[:400])

    @property
    def _race_seconds(self) -> float:
        return max(_SHORTEST_RACE, _RACE_STEPS * self._step_seconds)

    def _has_time(self) -> bool:
        return self._deadline.left > (STEPS + _FEWEST_RACE_STEPS) * self._step_seconds


def _without_gain(timing: Speedup) -> Outcome:
    return Outcome.SLOWER if timing.loses else Outcome.UNCLEAR
