"""Turns operator times and dependencies into a static schedule. Nothing here runs or times."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dlprof_jupyter.scheduler import policy
from dlprof_jupyter.scheduler.policy import Costs, Variant


@dataclass(frozen=True)
class TimedOperator:
    kind: str
    after: frozenset[int]
    """The earlier operators that must have ended before it starts."""
    times: Mapping[int, float]
    """Milliseconds by thread count."""
    alone: bool = False
    """Whether it must run on the calling thread, with nothing beside it."""
    shapes: str = ""

    def ms(self, threads: int) -> float:
        """Interpolated between the counts that were timed, and held level beyond them."""
        if threads in self.times:
            return self.times[threads]
        counts = sorted(self.times)
        return float(np.interp(threads, counts, [self.times[count] for count in counts]))


class Slot(NamedTuple):
    operator: int
    threads: int
    start_ms: float
    end_ms: float


Stage = list[list[Slot]]
"""What each pool runs, in order. Pool 0 is the calling thread, and stages do not overlap."""


@dataclass(frozen=True)
class Schedule:
    stages: list[Stage]
    total_ms: float


@dataclass
class _Chain:
    operators: list[int]
    ms: float
    alone: bool
    before: set[int] = field(default_factory=set)
    behind: set[int] = field(default_factory=set)


def best_counts(operators: Sequence[TimedOperator], most: int) -> dict[str, int]:
    """One count for each kind of operator, that of its longest instance, to limit switching."""
    longest = {operator.kind: operator for operator in sorted(operators, key=lambda o: o.ms(1))}
    counts = {}
    for kind, operator in longest.items():
        tried = sorted({most, *(count for count in operator.times if count < most)})
        best = min(tried, key=operator.ms)
        saving = operator.ms(most) - operator.ms(best)
        worthwhile = saving > max(2 * policy.SWITCH_MS, policy.CLIMB_GAIN * operator.ms(best))
        # Level beyond the last count timed means that the climb stopped there.
        counts[kind] = best if worthwhile or most > max(operator.times) else most
    return counts


def plan(
    operators: Sequence[TimedOperator], variant: Variant, cores: int, costs: Costs
) -> Schedule:
    """List scheduling of whole chains: the critical path first, each where it ends soonest."""
    chains = _chains(operators, costs.tiny)
    layout = _ScheduleBuilder(operators, variant, cores, costs)
    narrow = np.array([layout.ms(chain, variant.threads) for chain in chains])
    urgency, follows = narrow.copy(), np.eye(len(chains), dtype=bool)
    for index in reversed(range(len(chains))):
        for later in chains[index].behind:
            urgency[index] = max(urgency[index], narrow[index] + urgency[later])
            follows[index] |= follows[later]

    unplaced = narrow.copy()
    missing = [len(chain.before) for chain in chains]
    ready = sorted((-urgency[index], index) for index, count in enumerate(missing) if not count)
    while ready:
        _, index = heapq.heappop(ready)
        layout.place(index, chains[index], float(unplaced[~follows[index]].sum()))
        unplaced[index] = 0
        for later in chains[index].behind:
            missing[later] -= 1
            if not missing[later]:
                heapq.heappush(ready, (-urgency[later], later))
    return layout.finished()


class _ScheduleBuilder:
    def __init__(
        self, operators: Sequence[TimedOperator], variant: Variant, cores: int, costs: Costs
    ) -> None:
        self._operators, self._variant, self._costs = operators, variant, costs
        self._all_threads = cores if variant.widens else variant.threads
        self._counts = {
            most: best_counts(operators, most) for most in (1, variant.threads, self._all_threads)
        }
        self._pool_threads = [variant.threads] * variant.pools
        if variant.sibling:
            self._pool_threads.append(1)
        self._free_at = [0.0] * len(self._pool_threads)
        self._stages: list[Stage] = []
        self._open: Stage | None = None
        self._ended: dict[int, tuple[int, float]] = {}
        """The pool and end of each chain in the open stage."""

    def ms(self, chain: _Chain, most: int) -> float:
        operators = (self._operators[index] for index in chain.operators)
        return sum(operator.ms(self._counts[most][operator.kind]) for operator in operators)

    def place(self, index: int, chain: _Chain, independent_ms: float) -> None:
        end, start, pool = min(self._option(chain, pool) for pool in range(len(self._free_at)))
        on_sibling = pool >= self._variant.pools
        if (
            chain.alone
            or len(self._free_at) == 1
            or (not on_sibling and self._is_better_alone(chain, start, end, independent_ms))
        ):
            self._close()
            slots = self._slots(chain, self._all_threads, self._free_at[0])
            self._add_solo(slots)
            self._free_at = [slots[-1].end_ms] * len(self._free_at)
            return
        if self._open is None:
            self._open = [[] for _ in self._free_at]
        slots = self._slots(chain, self._pool_threads[pool], start, self._slowdown(pool))
        self._open[pool] += slots
        self._free_at[pool] = end
        self._ended[index] = pool, end

    def finished(self) -> Schedule:
        self._close()
        return Schedule(self._stages, self._free_at[0])

    def _slowdown(self, pool: int) -> float:
        return policy.SIBLING_SLOWDOWN if pool >= self._variant.pools else 1

    def _option(self, chain: _Chain, pool: int) -> tuple[float, float, int]:
        start = self._free_at[pool]
        for earlier in chain.before & self._ended.keys():
            where, end = self._ended[earlier]
            start = max(start, end if where == pool else end + self._costs.handover)
        if pool and not (self._open and self._open[pool]):
            start = max(start, self._free_at[pool] + self._costs.stage)
        if pool >= self._variant.pools and chain.ms > policy.SMALL_MS:
            return np.inf, start, pool
        return start + self.ms(chain, self._pool_threads[pool]) * self._slowdown(pool), start, pool

    def _is_better_alone(
        self, chain: _Chain, start: float, end: float, independent_ms: float
    ) -> bool:
        """Compares when this chain and all the work that does not need it could be over."""
        pools, busy_until = self._variant.pools, max(self._free_at)
        if not independent_ms and start >= busy_until and self._open is None:
            return True
        if not self._variant.widens or (pools == 1 and independent_ms):
            return False
        shared = (sum(self._free_at[:pools]) + end - start + independent_ms) / pools
        alone = busy_until + self.ms(chain, self._all_threads) + independent_ms / pools
        restart = self._costs.stage if self._open and independent_ms else 0
        return alone + restart < max(end, shared, busy_until)

    def _slots(self, chain: _Chain, most: int, now: float, slowdown: float = 1) -> list[Slot]:
        slots = []
        for index in chain.operators:
            operator = self._operators[index]
            threads = self._counts[most][operator.kind]
            slots.append(Slot(index, threads, now, now + slowdown * operator.ms(threads)))
            now = slots[-1].end_ms
        return slots

    def _add_solo(self, slots: list[Slot]) -> None:
        if self._stages and len(self._stages[-1]) == 1:
            self._stages[-1][0] += slots
        else:
            self._stages.append([slots])

    def _close(self) -> None:
        if self._open is not None and any(self._open[1:]):
            self._stages.append(self._open)
        elif self._open is not None:
            self._add_solo(self._open[0])
        self._open, self._ended = None, {}
        self._free_at = [max(self._free_at)] * len(self._free_at)


def _chains(operators: Sequence[TimedOperator], tiny_ms: float) -> list[_Chain]:
    """Joins runs without a fork, and tiny operators to their one neighbour. In running order."""
    chains = {
        index: _Chain([index], operator.ms(1), operator.alone, set(operator.after))
        for index, operator in enumerate(operators)
    }
    for index, chain in chains.items():
        for earlier in chain.before:
            chains[earlier].behind.add(index)

    def join(first: int, second: int, kept: int) -> None:
        head, tail, gone = chains[first], chains[second], first + second - kept
        both = {first, second}
        chains[kept] = joined = _Chain(
            head.operators + tail.operators,
            head.ms + tail.ms,
            head.alone or tail.alone,
            (head.before | tail.before) - both,
            (head.behind | tail.behind) - both,
        )
        del chains[gone]
        neighbours = [chains[n].behind for n in joined.before]
        for links in neighbours + [chains[n].before for n in joined.behind]:
            links.discard(gone)
            links.add(kept)

    # Each join keeps the number at which all its edges still point forwards.
    for index in list(chains):
        if len(chains[index].before) == 1 and operators[index].ms(1) < tiny_ms:
            (earlier,) = chains[index].before
            join(earlier, index, kept=earlier)
    for index in sorted(chains):
        if len(chains[index].behind) == 1 and chains[index].ms < tiny_ms:
            (later,) = chains[index].behind
            join(index, later, kept=later)
    for index in sorted(chains):
        if len(chains[index].before) == 1:
            (earlier,) = chains[index].before
            if len(chains[earlier].behind) == 1:
                join(earlier, index, kept=earlier)

    places = {index: place for place, index in enumerate(sorted(chains))}
    for chain in chains.values():
        chain.before = {places[index] for index in chain.before}
        chain.behind = {places[index] for index in chain.behind}
    return [chains[index] for index in places]
