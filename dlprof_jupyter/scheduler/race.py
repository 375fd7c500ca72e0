"""Lets plans take turns on the user's real steps, and picks one. It is told the times."""

import random
import statistics
from dataclasses import dataclass, field

from dlprof_jupyter.scheduler import policy
from dlprof_jupyter.trials.timing import speedup_of


@dataclass
class Turn:
    """One plan's block of consecutive steps. Backward times arrive later, or never."""

    plan: int
    forward_ms: list[float] = field(default_factory=list)
    backward_ms: list[float] = field(default_factory=list)

    def ms(self, with_backward: bool) -> float:
        """Leaves out the first steps, in which the threads of the plan before still spin."""
        passes = [self.forward_ms, self.backward_ms] if with_backward else [self.forward_ms]
        return sum(statistics.median(times[len(times) * 2 // 5 :]) for times in passes)

    @property
    def is_over(self) -> bool:
        steps, spent = len(self.forward_ms), sum(self.forward_ms) + sum(self.backward_ms)
        if steps >= policy.MOST_BLOCK_STEPS or spent >= policy.LONG_STEP_MS * max(1, steps):
            return True
        return steps >= 3 and spent >= policy.TURN_MS


class Race:
    """Plan 0 is the fallback, which stays unless another clearly beats it."""

    def __init__(self, plans: int) -> None:
        self.winner: int | None = 0 if plans == 1 else None
        self._turns: list[list[Turn]] = [[] for _ in range(plans)]
        self._running = list(range(plans))
        self._waiting: list[int] = []
        self._turn: Turn | None = None
        # Shuffled, so that the races of several graphs in one step do not move together.
        self._order = random.Random()

    def next_turn(self) -> Turn | None:
        """The turn that the coming step belongs to; None once there is a winner."""
        if self._turn is not None and not self._turn.is_over:
            return self._turn
        if not self._waiting and self.winner is None:
            self._judge()
            self._waiting = self._order.sample(self._running, len(self._running))
        if self.winner is not None:
            return None
        self._turn = Turn(self._waiting.pop())
        self._turns[self._turn.plan].append(self._turn)
        return self._turn

    def times(self) -> list[list[float]]:
        """Of each plan, by round."""
        with_backward = all(turn.backward_ms for turns in self._turns for turn in turns)
        return [[turn.ms(with_backward) for turn in turns] for turns in self._turns]

    def _judge(self) -> None:
        times = self.times()
        rounds = len(times[0])
        if rounds < 2:
            return

        def ratios(plan: int, other: int) -> list[float]:
            return [a / b for a, b in zip(times[plan], times[other], strict=True)]

        leader = min(self._running, key=lambda plan: statistics.median(ratios(plan, 0)))
        self._running = [
            plan
            for plan in self._running
            if not plan or min(ratios(plan, leader)) < policy.HOPELESS
        ]
        is_last = rounds >= policy.MOST_ROUNDS
        has_no_rival = len(self._running) <= 2 and rounds >= policy.FEWEST_ROUNDS
        pairs = list(zip(times[0], times[leader], strict=True))
        risk = policy.LAST_RISK if is_last else policy.EARLY_RISK
        if (is_last or has_no_rival) and speedup_of(pairs, risk).wins:
            self.winner = leader
        elif is_last or len(self._running) == 1:
            self.winner = 0
