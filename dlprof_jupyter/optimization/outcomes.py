"""What a search for remedies found, as plain data."""

from enum import StrEnum
from typing import Any, NamedTuple

from dlprof_jupyter.trials.timing import Speedup

Plan = dict[str, Any]
"""The settings of each remedy, as plain data."""


class Outcome(StrEnum):
    KEPT = "kept"
    FASTER = "faster"
    SLOWER = "slower"
    UNCLEAR = "no clear difference"
    DIFFERENT = "different results"
    FAILED = "failed"
    NOT_APPLICABLE = "not applicable"
    NOT_ALLOWED = "not allowed"
    """It applies, but changes more than speed. The detail says what, and how to allow it."""
    OUT_OF_TIME = "out of time"
    CONFIRMED = "confirmed"
    NOT_CONFIRMED = "not confirmed"


class Trial(NamedTuple):
    remedies: tuple[str, ...]
    against: tuple[str, ...]
    outcome: Outcome
    timing: Speedup | None = None
    detail: str = ""


class SearchResult(NamedTuple):
    plan: Plan
    artifacts: dict[str, Any]
    """What each remedy of the plan is applied with."""
    proof: Speedup | None
    """The last race, of `plan` against the original."""
    trials: list[Trial]
    tolerance: str
    notes: list[str]
