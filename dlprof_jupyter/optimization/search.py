"""`dl.optimize`: adds one remedy at a time to the best so far, then times the winner afresh."""

import math
from collections.abc import Iterable
from typing import Any

from dlprof_jupyter.base.errors import ArgumentError, TrialError
from dlprof_jupyter.base.progress import Deadline, announce, checked_budget, progress_bar
from dlprof_jupyter.optimization.arena import Arena, DifferentResults, Entrant, tolerance_of
from dlprof_jupyter.optimization.call_remedies import plan_allocator
from dlprof_jupyter.optimization.catalogue import COMPILERS, LOSSY, REMEDIES, Plan
from dlprof_jupyter.optimization.outcomes import Outcome, SearchResult, Trial
from dlprof_jupyter.optimization.subject import NotApplicable, Subject
from dlprof_jupyter.torch_compat.torch_internals import is_compiled
from dlprof_jupyter.trials.copying import snapshot_of
from dlprof_jupyter.trials.timing import Speedup, race

# Two copies of one step differ by about this much, through where their memory happens to lie.
_SMALLEST_GAIN = 1.02
_RACE_STEPS, _PROOF_STEPS, _SHORTEST_RACE = 12, 12, 5.0
_PROOF_PRECISION = 0.02
# About 4% at each look. The last race is what guards the claim.
_SEARCH_RISK = 0.3
# These leave the model's own code alone, so a compiler can follow them.
_BESIDE_THE_MODEL = {"allocator", "cut_backward", "fused_optimizer", "focal_loss", "bf16"}


def search_remedies(subject: Subject, budget: float, allow: Iterable[str]) -> SearchResult:
    subject.check()
    deadline, allowed = Deadline(checked_budget(budget)), _checked_allow(allow)
    if any(map(is_compiled, subject.model.modules())):
        raise ArgumentError("The model is compiled. Pass the plain one, or undo() first.")
    announce(f"Trying remedies on copies of the step, in worker processes, for up to {budget:g} s.")
    with (
        snapshot_of(*subject) as snapshot,
        Arena(snapshot) as arena,
        progress_bar("Optimizing", budget) as bar,
    ):
        search = _Search(arena, deadline, bar)
        search.run([name for name in REMEDIES if name not in LOSSY or name in allowed])
        plan, proof = search.proved()
    kept = (
        one for one in search.trials if one.outcome == Outcome.KEPT and one.remedies[-1] in plan
    )
    notes = [one.detail for one in kept if one.detail]
    return SearchResult(plan, proof, search.trials, str(tolerance_of(plan)), notes)


def _checked_allow(allow: Any) -> set[str]:
    names = [allow] if isinstance(allow, str) or not isinstance(allow, Iterable) else list(allow)
    if wrong := [name for name in names if name not in LOSSY]:
        raise ArgumentError(f"allow may name 'bf16' and 'int8', not {wrong[0]!r}.")
    return set(names)


class _Search:
    def __init__(self, arena: Arena, deadline: Deadline, bar: Any) -> None:
        self.trials: list[Trial] = []
        self._arena, self._whole, self._bar = arena, deadline, bar
        self._original = self._best = arena.start(deadline)
        self._settings: Plan = {}
        self._step_seconds = arena.step_seconds
        self._proof_seconds = min(
            deadline.left / 4, max(2 * _SHORTEST_RACE, _PROOF_STEPS * arena.step_seconds)
        )
        self._deadline = Deadline(deadline.left - self._proof_seconds)

    def run(self, names: list[str]) -> None:
        for name in (name for name in names if name not in COMPILERS):
            self._try_adding(name)
        self._give_second_chances()
        for name in (name for name in names if name in COMPILERS):
            self._try_compiler(name)
        self._try_alone()

    def proved(self) -> tuple[Plan, Speedup | None]:
        """The races that chose the winner flatter it, so the claim comes from one more."""
        if not self._best.plan:
            return {}, None
        self._show("the winner against the original")
        if not self._best.plan.keys() & {"allocator", *COMPILERS}:
            # Earlier candidates have grown its heap, which hides page faults.
            self._best.worker.close()
            self._arena.renew()
        try:
            best = self._living_best()
            rounds = self._arena.rounds(self._original, best)
            proof = race(rounds, Deadline(self._proof_seconds), precision=_PROOF_PRECISION)
        except (TrialError, DifferentResults) as error:
            self.trials.append(
                Trial(tuple(self._best.plan), (), Outcome.NOT_CONFIRMED, None, str(error))
            )
            return {}, None
        outcome = Outcome.CONFIRMED if _is_gain(proof) else Outcome.NOT_CONFIRMED
        self.trials.append(Trial(tuple(self._best.plan), (), outcome, proof))
        return (self._best.plan if _is_gain(proof) else {}), proof

    def _try_adding(self, name: str) -> None:
        if self._planned(name):
            outcome = self._trial({**self._best.plan, name: self._settings[name]})
            if name == "allocator" and outcome != Outcome.KEPT:
                self._arena.renew()

    def _give_second_chances(self) -> None:
        """Gains too small to show alone may show together, and Winograd gains from the layout."""
        promising = {
            trial.remedies[-1]: self._settings[trial.remedies[-1]]
            for trial in self.trials
            if trial.outcome == Outcome.UNCLEAR and trial.timing and trial.timing.ratio > 1
        }
        promising.pop("allocator", None)
        if len(promising) > 1 and self._has_time():
            self._trial({**self._best.plan, **promising})
        if "channels_last" in self._best.plan and "winograd" not in self._best.plan:
            self._try_adding("winograd")

    def _try_compiler(self, name: str) -> None:
        if not self._planned(name):
            return
        others = {key: value for key, value in self._best.plan.items() if key not in COMPILERS}
        outcome = self._trial({**others, name: self._settings[name]})
        beside = {key: value for key, value in others.items() if key in _BESIDE_THE_MODEL}
        if outcome in (Outcome.FAILED, Outcome.DIFFERENT) and beside != others and self._has_time():
            self._trial({**beside, name: self._settings[name]})

    def _try_alone(self) -> None:
        """With time to spare: what each remedy does by itself, which the findings quote."""
        spare = self._deadline.share(0.2)
        on_top = {t.remedies[-1] for t in self.trials if t.timing and t.against}
        keeps = {"allocator": True} if "allocator" in self._best.plan else {}
        for name in (name for name in self._settings if name in on_top - {*COMPILERS}):
            if spare.left < self._race_seconds * len(on_top) or name == "fuse_depthwise":
                continue
            try:
                self._show(f"{name} alone")
                base = self._arena.enter(keeps, spare) if keeps else self._original
                alone = self._arena.enter({**keeps, name: self._settings[name]}, self._deadline)
                timing = self._race(base, alone, self._race_seconds / 2)
                for entrant in (base, alone):
                    self._arena.dismiss(entrant)
            except (TrialError, DifferentResults):
                return
            outcome = Outcome.FASTER if _is_gain(timing) else _without_gain(timing)
            self.trials.append(Trial(tuple(alone.plan), tuple(keeps), outcome, timing))

    def _planned(self, name: str) -> bool:
        self._show(name)
        try:
            if name == "allocator":
                found = plan_allocator()
            else:
                # Finding that a remedy does not apply takes no time, so it is asked even then.
                found = self._arena.settings_for(name, self._best.plan, self._whole)
            if isinstance(found, NotApplicable):
                raise found
        except NotApplicable as reason:
            trial = Trial((name,), (), Outcome.NOT_APPLICABLE, None, str(reason))
            self.trials += [trial] * (trial not in self.trials)
        except TrialError as error:
            self._note_failure((name,), error)
        else:
            self._settings[name] = found
            return True
        return False

    def _trial(self, plan: Plan) -> str:
        names, against = tuple(plan), tuple(self._best.plan)
        if not self._has_time():
            self.trials.append(Trial(names, against, Outcome.OUT_OF_TIME, None))
            return Outcome.OUT_OF_TIME
        try:
            best = self._living_best()
            entrant = self._arena.enter(plan, self._deadline)
            timing = self._race(best, entrant, self._race_seconds)
        except DifferentResults as words:
            self.trials.append(Trial(names, against, Outcome.DIFFERENT, None, str(words)))
        except TrialError as error:
            self._note_failure(names, error)
        else:
            outcome = Outcome.KEPT if _is_gain(timing) else _without_gain(timing)
            detail = self._cost_of(names[-1], best, entrant, timing)
            self.trials.append(Trial(names, against, outcome, timing, detail))
            self._arena.dismiss(best if outcome == Outcome.KEPT else entrant)
            if outcome == Outcome.KEPT:
                self._best, self._step_seconds = entrant, timing.candidate_ms / 1e3
        return self.trials[-1].outcome

    def _race(self, best: Entrant, entrant: Entrant, seconds: float) -> Speedup:
        rounds, limit = self._arena.rounds(best, entrant), min(seconds, self._deadline.left)
        return race(rounds, Deadline(limit), risk=_SEARCH_RISK, worthwhile=_SMALLEST_GAIN)

    def _cost_of(self, name: str, best: Entrant, entrant: Entrant, timing: Speedup) -> str:
        if name == "allocator":
            before, after = (one.worker.resident_bytes() / 1e6 for one in (best, entrant))
            return (
                f"With the allocator settings the process holds {after:,.0f} MB between steps, "
                f"against {before:,.0f} MB. Undoing them needs a restart."
            )
        if name not in COMPILERS:
            return ""
        seconds = max(0.0, entrant.setup_seconds - self._original.setup_seconds)
        saved_ms = timing.baseline_ms - timing.candidate_ms
        steps = f"{math.ceil(1e3 * seconds / saved_ms):,} steps" if _is_gain(timing) else ""
        return f"Compiling took {seconds:.0f} s" + (f", won back in {steps}." if steps else ".")

    def _living_best(self) -> Entrant:
        """A worker may have been killed, as for lack of memory."""
        is_original = self._best is self._original
        self._original = self._revived(self._original)
        self._best = self._original if is_original else self._revived(self._best)
        return self._best

    def _revived(self, entrant: Entrant) -> Entrant:
        if entrant.worker.alive:
            return entrant
        self._arena.renew()
        patience = Deadline(max(self._whole.left, 60 + 3 * entrant.setup_seconds))
        return self._arena.enter(entrant.plan, patience)

    def _note_failure(self, names: tuple[str, ...], error: TrialError) -> None:
        outcome, detail = (
            (Outcome.FAILED, str(error)[:400]) if self._has_time() else (Outcome.OUT_OF_TIME, "")
        )
        self.trials.append(Trial(names, tuple(self._best.plan), outcome, None, detail))

    @property
    def _race_seconds(self) -> float:
        return max(_SHORTEST_RACE, _RACE_STEPS * self._step_seconds)

    def _has_time(self) -> bool:
        # Building a copy takes two steps, and the shortest race six.
        return self._deadline.left > 8 * self._step_seconds

    def _show(self, doing: str) -> None:
        self._bar.set_postfix_str(doing, refresh=False)
        self._bar.update(min(self._whole.used, self._whole.seconds) - self._bar.n)


def _is_gain(timing: Speedup) -> bool:
    return timing.wins and timing.ratio >= _SMALLEST_GAIN


def _without_gain(timing: Speedup) -> Outcome:
    return Outcome.SLOWER if timing.loses else Outcome.UNCLEAR
