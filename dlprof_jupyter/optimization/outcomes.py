"""What a search for remedies found, as plain data."""

import math
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

from dlprof_jupyter.trials.gap import Gap
from dlprof_jupyter.trials.timing import Speedup

Plan = dict[str, Any]
"""The settings of each remedy, as plain data."""


class Outcome(StrEnum):
    KEPT = "kept"
    FASTER = "faster"
    SLOWER = "slower"
    UNCLEAR = "no clear difference"
    DIFFERENT = "different results"
    TOO_COSTLY = "not worth its set-up"
    """Faster, but the job is too short to win back the time to compile."""
    FAILED = "failed"
    NOT_APPLICABLE = "not applicable"
    NOT_ALLOWED = "not allowed"
    """It applies, but changes more than speed. The detail says what, and how to allow it."""
    OUT_OF_TIME = "out of time"
    CONFIRMED = "confirmed"
    NOT_CONFIRMED = "not confirmed"


class Loss(NamedTuple):
    """Of quality, as a share."""

    measure: str
    lost: float
    limit: float

    @property
    def excess(self) -> float:
        return self.lost / self.limit if self.limit else math.inf if self.lost > 0 else 0


class Trial(NamedTuple):
    remedies: tuple[str, ...]
    against: tuple[str, ...]
    outcome: Outcome
    timing: Speedup | None = None
    detail: str = ""
    loss: Loss | None = None
    """For one with lower precision."""
    overall: float = math.nan
    """Its speed-up over the original, as the product of the races that led to it."""


class Scores(NamedTuple):
    """By the user's `quality`."""

    before: float
    after: float
    lowest: float
    """That may be kept."""


class SearchResult(NamedTuple):
    plan: Plan
    artifacts: dict[str, Any]
    """What each remedy of the plan is applied with."""
    proof: Speedup | None
    """The last race, of `plan` against the original."""
    trials: list[Trial]
    tolerance: str
    gap: Gap = Gap()
    scores: Scores | None = None
    trains: bool = False
    unrounded: "SearchResult | None" = None
    """The winner before lower precision was added, if it was."""


class Extent(Enum):
    """What the times of a job's proof stand for."""

    WHOLE = auto()
    EXTRAPOLATED = auto()
    """The whole job, from its first steps and its known length."""
    FIRST_STEPS = auto()


class BatchSizes(NamedTuple):
    now: int
    samples_per_s: dict[int, float]

    @property
    def best(self) -> int:
        """The smallest that is about as fast as any, if it is clearly faster than now."""
        rates = self.samples_per_s
        near = min(size for size, rate in rates.items() if rate >= 0.95 * max(rates.values()))
        return near if rates[near] >= 1.1 * rates[self.now] else self.now


class JobProof(NamedTuple):
    speedup: Speedup
    extent: Extent
    gap: Gap
    went_apart: bool
    """Whether the two sides were soon fed other inputs, so that few outputs were compared."""


def notes_of(found: SearchResult) -> list[str]:
    won = (trial for trial in found.trials if trial.outcome is Outcome.KEPT and trial.detail)
    return list({t.remedies[-1]: t.detail for t in won if t.remedies[-1] in found.plan}.values())
