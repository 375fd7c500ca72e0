"""Decides on remedies by running the job itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.jobs.proof import prove
from dlprof_jupyter.jobs.scouting import JobSeen
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.equivalence import EXACT
from dlprof_jupyter.optimization.outcomes import JobProof, Outcome, SearchResult, Trial
from dlprof_jupyter.optimization.remedy import Choice, Stage
from dlprof_jupyter.optimization.runner import tolerance_of
from dlprof_jupyter.trials.copying import Snapshot

Plans = dict[int, SearchResult]
"""By the position of each model."""


@dataclass
class JobRace:
    snapshot: Snapshot
    seen: JobSeen
    has_quality: bool

    def trial(self, plans: Plans, deadline: Deadline) -> tuple[Trial, JobProof | None]:
        """The outcome is as for a remedy in a search. There is a proof only if it is `kept`."""
        names = tuple(dict.fromkeys(name for found in plans.values() for name in found.plan))
        try:
            proof = prove(self.snapshot, self.seen, plans, deadline)
        except TrialError as error:
            return Trial(names, (), Outcome.FAILED, None, str(error)[:400]), None
        if words := self._difference(proof, plans):
            return Trial(names, (), Outcome.DIFFERENT, proof.speedup, words), None
        if proof.speedup.wins:
            return Trial(names, (), Outcome.KEPT, proof.speedup), proof
        outcome = Outcome.SLOWER if proof.speedup.loses else Outcome.UNCLEAR
        return Trial(names, (), outcome, proof.speedup), None

    def _difference(self, proof: JobProof, plans: Plans) -> str:
        tolerance = tolerance_of([one for found in plans.values() for one in choices_of(found)])
        if tolerance.is_lossy and self.has_quality:
            return ""
        # The search has allowed for a model that amplifies rounding.
        allowed = max(tolerance.outputs, *(2 * found.gap.relative for found in plans.values()))
        if proof.gap.relative <= allowed:
            return ""
        return f"outputs differ by {proof.gap.relative:.2g}, where {allowed:.2g} is allowed"


def choices_of(found: SearchResult) -> list[Choice]:
    return [Choice(REMEDIES[name], one, found.artifacts[name]) for name, one in found.plan.items()]


def attempts(winners: Plans) -> Iterator[Plans]:
    """What fails on the job's own range of batches is tried again without its bolder parts."""
    unrounded = {position: found.unrounded or found for position, found in winners.items()}
    plain = {position: keeping(found, _is_plain) for position, found in unrounded.items()}
    tried: list[object] = []
    for plans in (winners, unrounded, plain):
        if any(settings := [found.plan for found in plans.values()]) and settings not in tried:
            tried.append(settings)
            yield plans


def keeping(found: SearchResult, is_kept: Callable[[Choice], bool]) -> SearchResult:
    kept = [choice for choice in choices_of(found) if is_kept(choice)]
    if len(kept) == len(found.plan):
        return found
    plan = {choice.remedy.name: choice.settings for choice in kept}
    return SearchResult(plan, found.artifacts, None, found.trials, str(EXACT), trains=found.trains)


def _is_plain(choice: Choice) -> bool:
    return (
        choice.remedy.stage not in (Stage.ENGINE, Stage.GRAPH)
        and not choice.remedy.tolerance.is_lossy
    )
