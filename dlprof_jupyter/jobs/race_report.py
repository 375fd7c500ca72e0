"""What `dl.race` found, as plain data."""

from typing import NamedTuple

from dlprof_jupyter.base.report_store import Reports
from dlprof_jupyter.trials.timing import Speedup


class Entrant(NamedTuple):
    name: str
    timing: Speedup | None
    """Against the first. None if it failed."""
    difference: float
    """The largest in what it returned. NaN if nothing could be compared."""
    quality: float | None = None
    keeps_quality: bool = True
    detail: str = ""


class RaceReport(NamedTuple):
    entrants: list[Entrant]

    @property
    def best(self) -> Entrant:
        """The first, unless another is clearly faster and keeps the quality."""
        winners = [
            (one.timing.ratio, one)
            for one in self.entrants
            if one.timing and one.timing.wins and one.keeps_quality
        ]
        return max(winners, key=lambda pair: pair[0])[1] if winners else self.entrants[0]


races = Reports[RaceReport]("race")
