"""The search policy: seeds, a climb, heats, and a final. Its timer and clock are given to it."""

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
from dlprof_jupyter.trials.candidate import Threads
from dlprof_jupyter.trials.timing import Speedup, in_turns, race, trimmed_mean

# The shares of the budget by which the climb and the heats end. The final has the rest.
_CLIMB_ENDS, _HEATS_END = 0.45, 0.72
# Six rounds, the fewest in which the final survives a stall. Short heats are the lesser loss.
_FINAL_BLOCKS = 12
# How fast a curve is taken to fall, at most, inside a gap: as this power of the thread count.
_SLOPE = 0.45
_WORTH_FINDING = 0.03
_FEWEST_RACERS, _MOST_RACERS, _MOST_ROUNDS = 3, 6, 12
_FIRST_MARGIN = 0.12


def seeds(current: Threads, width: float, topology: Topology, scheduled: bool) -> list[Threads]:
    """The guideline, the usual recommendations, and the counts at which the hardware changes."""
    advice = recommendations(width, topology)
    counts = [topology.usable, *(one.threads for one in advice), topology.cores_per_socket]
    counts += [topology.fast_cores, topology.hardware_threads, 1]
    found = [current, *(Threads(count, current.inter) for count in counts)]
    if scheduled:
        # The width's floor is fragile, so its ceiling is tried too.
        pools = [advice[0].pools, min(math.ceil(width), topology.usable), topology.sockets, 1]
        found[1:1] = [Threads(topology.usable, count) for count in pools]
    return list(dict.fromkeys(found))


class ThreadSearch:
    def __init__(self, measure: Callable[[Threads], float], deadline: Deadline) -> None:
        self._measure, self._deadline = measure, deadline
        self.samples: dict[Threads, list[float]] = defaultdict(list)

    def run(self, start: Sequence[Threads], most_threads: int) -> tuple[Threads, Speedup | None]:
        """`start[0]` is in force. Gives the best other setting and, time allowing, its speed-up."""
        current = start[0]
        for place, setting in enumerate(start):
            if place < 2 or self._is_before(_HEATS_END):
                self.sample(setting)
        self._climb(most_threads)
        others = [setting for setting in self.samples if setting != current]
        if not others:
            return current, None
        challenger = self._heats(others)
        if not self._deadline.left:
            return challenger, None
        # The best of many looks better than it is, so only new measurements may give the verdict.
        timers = partial(self.sample, current), partial(self.sample, challenger)
        return challenger, race(in_turns(*timers), self._deadline)

    def sample(self, setting: Threads) -> float:
        cost = self._measure(setting)
        self.samples[setting].append(cost)
        return cost

    def _level(self, setting: Threads) -> float:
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

    def _next_step(self, leader: Threads, most_threads: int) -> Threads | None:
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

    def _heats(self, settings: Iterable[Threads]) -> Threads:
        """Close candidates take turns, and the margin for staying in narrows with each round."""
        racers = sorted(settings, key=self._level)
        for rounds in range(1, _MOST_ROUNDS):
            reach = self._level(racers[0]) + _FIRST_MARGIN / rounds
            close = [one for one in racers[:_MOST_RACERS] if self._level(one) <= reach]
            # One stall must not put a setting out of the heats.
            racers = close if rounds > 1 else racers[: max(len(close), _FEWEST_RACERS)]
            if len(racers) == 1:
                break
            for setting in racers:
                if self._is_before(_HEATS_END) and self._blocks_left() > _FINAL_BLOCKS:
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
