"""Adds one remedy at a time to the best so far, then times the winner afresh."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.optimization.equivalence import STEPS
from dlprof_jupyter.optimization.outcomes import Outcome, SearchResult, Trial
from dlprof_jupyter.optimization.remedy import Choice, NotApplicable, Remedy, Stage
from dlprof_jupyter.optimization.runner import DifferentResults, ReadyCopy, Runner, tolerance_of
from dlprof_jupyter.trials.timing import CLEAR_LOSS, Speedup, race

_RACE_STEPS, _PROOF_STEPS, _SHORTEST_RACE = 12, 20, 5.0
_FEWEST_RACE_STEPS = 6
_PROOF_PRECISION = 0.02
# About 4% at each look. The last race is what guards the claim.
_SEARCH_RISK = 0.3
_WORTH_ANOTHER_RACE, _LONGER = 1.05, 3
_HARMLESS = 0.97
_MOST_CAREFUL_TRIES, _FAR_BELOW_LIMIT = 3, 0.25
# Remedies for layers seldom gain more than this together.
_BEYOND_LAYERS, _RACES_FOR_LAYERS = 1.6, 10
# In seconds. The tensors of a shorter step are too small to be handed back to the system.
_STEADY_ANYWAY = 0.01
_SETTLED = (Outcome.KEPT, Outcome.FASTER, Outcome.SLOWER, Outcome.DIFFERENT, Outcome.TOO_COSTLY)


class RemedySearch:
    """With `steps_ahead` the steps stand for a job that long, and the caller proves the winner.

    It keeps `callers_proof` seconds for that, beyond the deadline.
    """

    def __init__(
        self,
        runner: Runner,
        deadline: Deadline,
        allowed: Collection[str],
        show: Callable[[str, Sequence[Trial]], None],
        steps_ahead: float | None = None,
        callers_proof: float = 0,
    ) -> None:
        self._runner, self._allowed, self._steps_ahead = runner, allowed, steps_ahead
        self._trials: list[Trial] = []
        self._show: Callable[[str], None] = lambda doing: show(doing, self._trials)
        self._set_aside: Choice | None = None
        self._ground: Choice | None = None
        self._choices: dict[str, Choice] = {}
        self._original = self._best = runner.original()
        self._unrounded: ReadyCopy | None = None
        self._step_seconds, self._overall = runner.step_seconds, 1.0
        wanted = max(2 * _SHORTEST_RACE, _PROOF_STEPS * self._step_seconds)
        self._proof_seconds = min(deadline.left / 4, wanted) if steps_ahead is None else 0
        self._deadline = deadline.within(deadline.left - self._proof_seconds)
        self._proof_seconds += callers_proof

    def run(self, remedies: Iterable[Remedy], earlier: SearchResult | None = None) -> SearchResult:
        """Goes on from an `earlier` search on the same step, if its winners may be used now."""
        in_order = self._ordered(remedies)
        untried = self._resume(earlier, in_order) if earlier else in_order
        whole = self._deadline
        if not self._runner.trains and any(one.stage is Stage.ENGINE for one in untried):
            untried = self._try_engines(untried)
        graphs = [one for one in untried if one.stage is Stage.GRAPH]
        if self._set_aside or any(one.name in self._allowed for one in graphs):
            # It has to meet the best of the others, so it cannot go first. It keeps its time.
            self._deadline = whole.share(0.5)
        for remedy in (one for one in untried if one not in graphs):
            self._try_adding(remedy)
            self._steady_the_ground(remedy)
        self._try_to_stay_exact()
        self._give_second_chances(in_order)
        if ground := self._ground:
            self._race_the_undecided_again(in_order)
            self._leave_the_ground(ground)
        self._deadline = whole
        if self._set_aside:
            self._trial([self._set_aside])
        for remedy in graphs:
            self._try_adding(remedy)
        if not self._best.choices:
            self._borrow_from_the_proof(untried)
        self._race_the_undecided_again(graphs if ground else in_order)
        self._try_alone()
        return self._result()

    def _try_engines(self, remedies: list[Remedy]) -> list[Remedy]:
        """Returns those that are left to try."""
        first = [one for one in remedies if one.stage in (Stage.GRADIENTS, Stage.ENGINE)]
        for remedy in first:
            self._try_adding(remedy)
        rest = [one for one in remedies if one not in first]
        engine = self._engine_with_all_calls()
        is_alone = len(self._best.choices) == 1
        has_time = self._deadline.left > _RACES_FOR_LAYERS * self._race_seconds
        if engine and is_alone and has_time and self._overall < _BEYOND_LAYERS:
            # The layers get their chance without it, and then it meets the best of them.
            self._runner.dismiss(self._best)
            self._best, self._overall = self._original, 1.0
            self._step_seconds, self._set_aside = self._runner.step_seconds, engine
        return rest

    def _steady_the_ground(self, remedy: Remedy) -> None:
        """Although it has not won, both sides of the next races get it."""
        has_lost = any(
            t.remedies[-1] == remedy.name and t.outcome in (Outcome.UNCLEAR, Outcome.SLOWER)
            for t in self._trials
        )
        is_worth_it = self._step_seconds > _STEADY_ANYWAY and not self._engine_with_all_calls()
        if remedy.steadies_times and has_lost and is_worth_it:
            self._ground = self._choices[remedy.name]
            self._best = self._runner.change_ground([self._ground], self._best)

    def _leave_the_ground(self, ground: Choice) -> None:
        """It stays only if it now wins by itself, as it may in a step that has become faster."""
        self._ground, self._best = None, self._runner.change_ground([], self._best)
        if self._best.choices:
            self._race_again(ground)

    def _engine_with_all_calls(self) -> Choice | None:
        return next((c for c in self._best.choices if c.remedy.takes_all_calls(c.artifact)), None)

    def _ordered(self, remedies: Iterable[Remedy]) -> list[Remedy]:
        """What the user named; what changes the ground for the others; then by promise."""
        shares = self._runner.work_shares()

        def place(remedy: Remedy) -> tuple[bool, int, float]:
            saved = sum(share * part for share, part in zip(shares, remedy.saves, strict=True))
            stage = Stage.LAYERS if remedy.stage is Stage.STEP else remedy.stage
            return remedy.name not in self._allowed, stage.value, -saved / remedy.trial_cost

        return sorted(remedies, key=place)

    def _resume(self, earlier: SearchResult, remedies: list[Remedy]) -> list[Remedy]:
        """Those that are still to be tried: first the ones that never were."""
        known = {remedy.name: remedy for remedy in remedies}
        plan = earlier.plan.items()
        if not all(name in known and self._permits(known[name], one) for name, one in plan):
            return remedies
        try:
            kept = [self._runner.choice_of(known[name], settings) for name, settings in plan]
            best = self._runner.prepare(kept, self._deadline) if kept else self._best
            if self._runner.lost_quality(best, self._deadline):
                self._runner.dismiss(best)
                return remedies
        except (TrialError, DifferentResults, NotApplicable):
            return remedies
        self._best = best
        self._overall = max(
            [1.0, *(t.overall for t in earlier.trials if kept and t.outcome is Outcome.KEPT)]
        )
        self._trials += [
            trial
            for trial in earlier.trials
            if trial.outcome in _SETTLED and {*trial.remedies} <= known.keys()
            # Without a confirmed winner, what won on the way there is in doubt.
            if kept or not (trial.against or trial.outcome is Outcome.KEPT)
        ]
        settled = {*earlier.plan, *(trial.remedies[-1] for trial in self._trials)}
        begun = {t.remedies[-1] for t in earlier.trials if t.timing or t.outcome is Outcome.FAILED}
        left = (remedy for remedy in remedies if remedy.name not in settled)
        return sorted(left, key=lambda remedy: remedy.name in begun)

    def _result(self) -> SearchResult:
        proof = self._proof() if self._steps_ahead is None else None
        is_kept = self._steps_ahead is not None or (proof and proof.wins)
        result = self._result_of(self._best if is_kept else self._original, proof)
        if self._unrounded and is_kept:
            return result._replace(unrounded=self._result_of(self._unrounded, None))
        return result

    def _result_of(self, best: ReadyCopy, proof: Speedup | None) -> SearchResult:
        return SearchResult(
            plan={one.remedy.name: one.settings for one in best.choices},
            artifacts={one.remedy.name: one.artifact for one in best.choices},
            proof=proof,
            trials=self._trials,
            tolerance=str(tolerance_of(best.choices)),
            gap=best.gap,
            scores=best.scores,
            trains=self._runner.trains,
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
            # A noisy race goes on with time that the trials have left.
            seconds = self._proof_seconds + min(self._deadline.left, self._proof_seconds)
            proof = race(rounds, self._deadline.within(seconds), precision=_PROOF_PRECISION)
        except TrialError as error:
            self._trials.append(Trial(best.names, (), Outcome.NOT_CONFIRMED, None, str(error)))
            return None
        outcome = Outcome.CONFIRMED if proof.wins else Outcome.NOT_CONFIRMED
        self._trials.append(Trial(best.names, (), outcome, proof))
        return proof

    def _try_adding(self, remedy: Remedy) -> None:
        """One that is faster but loses too much quality is tried again more carefully.

        If that proves far more careful than needed, one in between gets a trial too.
        """
        settings, too_bold = None, None
        for _ in range(1 + _MOST_CAREFUL_TRIES):
            if not (choice := self._planned(remedy, settings)):
                return
            self._trial([choice])
            _, _, outcome, timing, _, loss, _ = self._trials[-1]
            if outcome is Outcome.DIFFERENT and timing and timing.wins and loss:
                if remedy.name in self._best.names:
                    return
                too_bold = choice, min(max(1, loss.excess), 50)
                asked = too_bold[1]
            elif outcome is Outcome.KEPT and too_bold and loss and loss.excess < _FAR_BELOW_LIMIT:
                # Half as careful, on a log scale.
                choice, asked, too_bold = too_bold[0], math.sqrt(too_bold[1]), None
            else:
                return
            try:
                settings = self._runner.more_careful(choice, asked)
            except TrialError:
                return
            if not settings:
                return

    def _borrow_from_the_proof(self, remedies: Iterable[Remedy]) -> None:
        """Its time would go unused unless one of those that were left out wins."""
        late = {t.remedies[-1] for t in self._trials if t.outcome is Outcome.OUT_OF_TIME}
        if late:
            self._proof_seconds /= 2
            self._deadline = self._deadline.within(self._deadline.left + self._proof_seconds)
            self._trials[:] = [t for t in self._trials if t.outcome is not Outcome.OUT_OF_TIME]
        for remedy in (one for one in remedies if one.name in late):
            self._try_adding(remedy)

    def _ties(self, above: float) -> list[tuple[Choice, Speedup]]:
        """Those whose latest race showed no clear difference."""
        latest = {trial.remedies[-1]: trial for trial in self._trials}
        return [
            (self._choices[name], trial.timing)
            for name, trial in latest.items()
            if trial.outcome is Outcome.UNCLEAR and trial.timing and trial.timing.ratio > above
            if name not in self._best.names and self._choices[name] is not self._ground
        ]

    def _undecided(self, above: float = 1) -> list[tuple[Choice, Speedup]]:
        """The ties that would displace nothing."""
        kept = list(self._best.choices)
        return [tie for tie in self._ties(above) if self._left_by(tie[0]) == kept]

    def _try_to_stay_exact(self) -> None:
        """One that ties with lower precision may beat it with those that gained nothing there."""
        others = [one for one, _ in self._undecided(_HARMLESS) if not one.remedy.tolerance.is_lossy]
        for choice, _ in self._ties(CLEAR_LOSS):
            is_exact = not tolerance_of([*self._left_by(choice), choice]).is_lossy
            if is_exact and tolerance_of(self._best.choices).is_lossy:
                team = _compatible([choice, *others])
                if len(team) > 1 and team[0] is choice and self._has_time():
                    self._trial([*team[1:], choice])

    def _give_second_chances(self, remedies: Iterable[Remedy]) -> None:
        """Gains too small to show alone may show together, or beside a remedy that came later."""
        promising = _compatible(choice for choice, _ in self._undecided())
        if len(promising) > 1 and self._has_time():
            self._trial(promising)
        for remedy in remedies:
            own = [trial for trial in self._trials if trial.remedies[-1] == remedy.name]
            met = {name for trial in own if trial.timing for name in trial.remedies}
            helpers = {*remedy.helped_by} & {*self._best.names} - met
            if helpers and remedy.name not in self._best.names:
                self._try_adding(remedy)

    def _race_the_undecided_again(self, among: Collection[Remedy]) -> None:
        names = {one.name for one in among}
        for choice, timing in sorted(self._undecided(), key=lambda one: -one[1].ratio):
            if timing.high > _WORTH_ANOTHER_RACE and choice.remedy.name in names:
                self._race_again(choice)

    def _race_again(self, choice: Choice) -> None:
        if self._deadline.left > (seconds := _LONGER * self._race_seconds) / 2:
            self._show(f"{choice.remedy.name} again")
            self._trial([choice], seconds)
            if self._trials[-1].outcome is Outcome.OUT_OF_TIME:
                # It had its trial, and that one stands.
                self._trials.pop()

    def _try_alone(self) -> None:
        """With time to spare: what each remedy does by itself, which the findings quote."""
        spare = self._deadline.share(0.2)
        lasting = [one for one in self._best.choices if one.remedy.lasting_effect]
        on_top = {
            t.remedies[-1] for t in self._trials if t.timing and len(t.against) > len(lasting)
        }
        for name, choice in self._choices.items():
            if name not in on_top or choice.remedy.stage in (
                Stage.PROCESS,
                Stage.ENGINE,
                Stage.GRAPH,
            ):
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

    def _permits(self, remedy: Remedy, settings: object) -> bool:
        return (
            not remedy.needs_consent(settings) or (remedy.consent or remedy.name) in self._allowed
        )

    def _planned(self, remedy: Remedy, settings: object = None) -> Choice | None:
        self._show(remedy.name)
        try:
            # Finding that a remedy does not apply takes no time, so it is asked even at the end.
            self._check_that_it_can_win(remedy)
            beside, name = self._beside(remedy), remedy.consent or remedy.name
            settings = settings or self._runner.settings_for(remedy, beside)
            if not self._permits(remedy, settings):
                advice = f'{remedy.side_effect} To try it, pass allow=("{name}",).'
                trial = Trial((name,), (), Outcome.NOT_ALLOWED, None, advice)
            elif self._has_time():
                self._choices[remedy.name] = self._runner.choice_of(remedy, settings, beside)
                return self._choices[remedy.name]
            else:
                trial = Trial((remedy.name,), self._best.names, Outcome.OUT_OF_TIME)
        except NotApplicable as reason:
            trial = Trial((remedy.name,), (), Outcome.NOT_APPLICABLE, None, str(reason))
        except TrialError as error:
            trial = self._failure((remedy.name,), error)
        if trial not in self._trials:
            self._trials.append(trial)
        return None

    def _check_that_it_can_win(self, remedy: Remedy) -> None:
        if any(t.timing and t.remedies[-1] == remedy.outdone_by for t in self._trials):
            raise NotApplicable(f"{remedy.outdone_by} does the same and more, and was timed")
        if (kept := self._engine_with_all_calls()) is None:
            return
        engine = kept.remedy
        if remedy.stage is Stage.LAYERS or remedy.acts_on_process or remedy.name in engine.excludes:
            raise NotApplicable(f"{engine.name} runs all of the model's layers")
        if remedy.stage is Stage.GRAPH and engine.consent not in (None, remedy.consent):
            raise NotApplicable(f"compiling is slow, and {engine.name} computes with fewer bits")

    def _beside(self, remedy: Remedy) -> list[Choice]:
        """Those kept so far that can act together with it."""
        return [one for one in self._best.choices if not one.remedy.conflicts_with(remedy)]

    def _left_by(self, *added: Choice) -> list[Choice]:
        kept = list(self._best.choices)
        for new in added:
            kept = [left for one in kept if (left := new.remedy.leaves_of(one, new.artifact))]
        return kept

    def _trial(self, added: Sequence[Choice], seconds: float | None = None) -> None:
        choices = [*self._left_by(*added), *added]
        names, against = tuple(one.remedy.name for one in choices), self._best.names
        if not self._has_time():
            self._trials.append(Trial(names, against, Outcome.OUT_OF_TIME))
            return
        try:
            rival = self._runner.prepare(choices, self._deadline)
            try:
                trial = self._contest(rival, seconds or self._race_seconds)
            except TrialError:
                self._runner.dismiss(rival)
                raise
        except DifferentResults as words:
            self._trials.append(Trial(names, against, Outcome.DIFFERENT, None, str(words)))
        except TrialError as error:
            self._trials.append(self._failure(names, error))
        else:
            self._trials.append(trial)
            is_kept = trial.outcome is Outcome.KEPT
            self._runner.dismiss(self._best if is_kept else rival)
            if is_kept and trial.timing:
                is_lossy = tolerance_of(rival.choices).is_lossy
                self._unrounded = (self._unrounded or self._best) if is_lossy else None
                self._best, self._step_seconds = rival, trial.timing.candidate_ms / 1e3
                self._overall = trial.overall

    def _contest(self, rival: ReadyCopy, seconds: float) -> Trial:
        best, newest = self._best, rival.choices[-1].remedy
        if newest.tolerance.is_lossy and rival.gap == best.gap:
            reason = "it changed no output at all, so none of its layers ran"
            return Trial((newest.name,), (), Outcome.NOT_APPLICABLE, None, reason)
        timing = self._race(best, rival, seconds)
        before = self._runner.footprint(best, timing.baseline_ms)
        after = self._runner.footprint(rival, timing.candidate_ms)
        outcome, overall = Outcome.KEPT, self._overall * timing.ratio
        detail = newest.describe(rival.choices[-1].artifact) + newest.cost(before, after)
        saved_seconds = (before.step_ms - after.step_ms) / 1e3 * (self._steps_ahead or math.inf)
        if not timing.wins:
            outcome = _without_gain(timing)
        elif newest.sets_up_in_calls and after.setup_seconds > saved_seconds:
            outcome = Outcome.TOO_COSTLY
        # One that lost to a bolder one may still be the user's choice, so its quality is shown.
        is_of_use = outcome is Outcome.KEPT or (newest.tolerance.is_lossy and overall > 1.1)
        if is_of_use and (words := self._runner.lost_quality(rival, self._deadline)):
            outcome = Outcome.DIFFERENT if outcome is Outcome.KEPT else outcome
            detail = f"{words}. {detail}" if detail else words
        return Trial(rival.names, best.names, outcome, timing, detail, rival.loss, overall)

    def _race(self, best: ReadyCopy, rival: ReadyCopy, seconds: float) -> Speedup:
        rounds = self._runner.rounds(best, rival)
        limit = self._deadline.within(min(seconds, self._deadline.left))
        overtime = self._deadline.within(min(_LONGER * seconds, self._deadline.left))
        return race(rounds, limit, risk=_SEARCH_RISK, drops_losers=True, overtime=overtime)

    def _failure(self, names: tuple[str, ...], error: TrialError) -> Trial:
        if not self._has_time():
            return Trial(names, self._best.names, Outcome.OUT_OF_TIME)
        return Trial(names, self._best.names, Outcome.FAILED, None, str(error)[:400])

    @property
    def _race_seconds(self) -> float:
        return max(_SHORTEST_RACE, _RACE_STEPS * self._step_seconds)

    def _has_time(self) -> bool:
        return self._deadline.left > (STEPS + _FEWEST_RACE_STEPS) * self._step_seconds


def _compatible(choices: Iterable[Choice]) -> list[Choice]:
    team: list[Choice] = []
    for choice in choices:
        others = (one.remedy for one in team)
        # What cannot be undone has to win by itself.
        if not (choice.remedy.lasting_effect or any(map(choice.remedy.conflicts_with, others))):
            team.append(choice)
    return team


def _without_gain(timing: Speedup) -> Outcome:
    return Outcome.SLOWER if timing.loses or timing.ratio < CLEAR_LOSS else Outcome.UNCLEAR
