"""The search policy: seeds, a climb, a race, and a duel. Its timer and clock are given to it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.machine.topology import Topology
from dlprof_jupyter.threads.guideline import recommendations
from dlprof_jupyter.threads.report import Setting
from dlprof_jupyter.trials.timing import Speedup, duel, trimmed_mean

# The shares of the budget by which the climb and the race end. The duel has the rest.
_CLIMB_ENDS, _RACE_ENDS = 0.45, 0.72
# Six rounds, the fewest in which a duel survives a stall. A short race is the lesser loss.
_DUEL_BLOCKS = 12
# How fast a curve is taken to fall, at most, inside a gap: as this power of the thread count.
_SLOPE = 0.45
_WORTH_FINDING = 0.03
_FEWEST_RACERS, _MOST_RACERS, _MOST_ROUNDS = 3, 6, 12
_FIRST_MARGIN = 0.12


def seeds(current: Setting, width: float, topology: Topology, scheduled: bool) -> list[Setting]:
    """The guideline, the usual recommendations, and the counts at which the hardware changes."""
    advice = recommendations(width, topology)
    counts = [topology.usable, *(one.threads for one in advice), topology.cores_per_socket]
    counts += [topology.fast_cores, topology.hardware_threads, 1]
    found = [current, *(Setting(count, current.inter) for count in counts)]
    if scheduled:
        # The width's floor is fragile, so its ceiling is tried too.
        pools = [advice[0].pools, min(math.ceil(width), topology.usable), topology.sockets, 1]
        found[1:1] = [Setting(topology.usable, count) for count in pools]
    return list(dict.fromkeys(found))


class Search:
    def __init__(self, measure: Callable[[Setting], float], deadline: Deadline) -> None:
        self._measure, self._deadline = measure, deadline
        self.samples: dict[Setting, list[float]] = defaultdict(list)

    def run(self, start: Sequence[Setting], most_threads: int) -> tuple[Setting, Speedup | None]:
        """`start[0]` is in force. Gives the best other setting and, time allowing, its speed-up."""
        current = start[0]
        for place, setting in enumerate(start):
            if place < 2 or self._is_before(_RACE_ENDS):
                self.sample(setting)
        self._climb(most_threads)
        others = [setting for setting in self.samples if setting != current]
        if not others:
            return current, None
        challenger = self._race(others)
        if not self._deadline.left:
            return challenger, None
        # The best of many looks better than it is, so only new measurements may give the verdict.
        timers = partial(self.sample, current), partial(self.sample, challenger)
        return challenger, duel(*timers, self._deadline)

    def sample(self, setting: Setting) -> float:
        cost = self._measure(setting)
        self.samples[setting].append(cost)
        return cost

    def estimate(self, setting: Setting) -> tuple[float, float, float]:
        """The cost and its 95% interval, which is unknown until there are three samples."""
        logs = np.log(self.samples[setting]).tolist()
        centre, margin = trimmed_mean(logs)
        margin = min(margin, 700) if len(logs) > 2 else math.nan
        return math.exp(centre), math.exp(centre - margin), math.exp(centre + margin)

    def _level(self, setting: Setting) -> float:
        """The log of the cost. Of two samples, the higher may be a stall."""
        logs = sorted(map(math.log, self.samples[setting]))
        if len(logs) == 2:
            return logs[0] + min((logs[1] - logs[0]) / 2, _WORTH_FINDING)
        return statistics.median(logs) if len(logs) < 5 else trimmed_mean(logs)[0]

    def _is_before(self, share: float) -> bool:
        return self._deadline.used < share * self._deadline.seconds

    def _blocks_left(self) -> float:
        blocks = sum(map(len, self.samples.values()))
        return self._deadline.left * blocks / max(self._deadline.used, 1e-9)

    def _climb(self, most_threads: int) -> None:
        while self._is_before(_CLIMB_ENDS):
            leader = min(self.samples, key=self._level)
            step = self._next_step(leader, most_threads)
            if step is None:
                return
            self.sample(step)

    def _next_step(self, leader: Setting, most_threads: int) -> Setting | None:
        """A count inside the gap that could hide the most."""
        curve = {s.intra: self._level(s) for s in self.samples if s.inter == leader.inter}
        counts = sorted({1, *curve})
        levels = [curve.get(count, math.inf) for count in counts]
        gaps = [
            (min(levels[place : place + 2]) - _SLOPE * math.log(high / low), place)
            for place, (low, high) in enumerate(pairwise(counts))
            if min(high, most_threads + 1) - low > 1
        ]
        if not gaps or min(gaps)[0] > self._level(leader) - _WORTH_FINDING:
            return None
        place = min(gaps)[1]
        low, high = counts[place], min(counts[place + 1], most_threads + 1)
        guess = _dip(counts, levels, place) or math.sqrt(low * high)
        return leader._replace(intra=min(max(round(guess), low + 1), high - 1))

    def _race(self, settings: Iterable[Setting]) -> Setting:
        """Close candidates take turns, and the margin for staying in narrows with each round."""
        racers = sorted(settings, key=self._level)
        for rounds in range(1, _MOST_ROUNDS):
            reach = self._level(racers[0]) + _FIRST_MARGIN / rounds
            close = [one for one in racers[:_MOST_RACERS] if self._level(one) <= reach]
            # One stall must not put a setting out of the race.
            racers = close if rounds > 1 else racers[: max(len(close), _FEWEST_RACERS)]
            if len(racers) == 1:
                break
            for setting in racers:
                if self._is_before(_RACE_ENDS) and self._blocks_left() > _DUEL_BLOCKS:
                    self.sample(setting)
            racers.sort(key=self._level)
        return racers[0]


def _dip(counts: list[int], levels: list[float], gap: int) -> float | None:
    """The bottom of a parabola through the gap's better end and its neighbours, if inside it."""
    middle = gap if levels[gap] < levels[gap + 1] else gap + 1
    around = slice(middle - 1, middle + 2)
    if not 0 < middle < len(counts) - 1 or not np.isfinite(levels[around]).all():
        return None
    bend, slope, _ = np.polyfit(np.log(counts[around]), levels[around], 2)
    low, high = math.log(counts[gap]), math.log(counts[gap + 1])
    if bend > 0 and abs(-slope / (2 * bend) - (low + high) / 2) < (high - low) / 4:
        return math.exp(-slope / (2 * bend))
    return None
