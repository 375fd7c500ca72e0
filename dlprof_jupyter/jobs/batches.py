"""Sorts a model's batches into kinds, and chooses a few that stand for all of its time."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn

from dlprof_jupyter.jobs.kept_calls import KeptCall, Round
from dlprof_jupyter.optimization.one_step import is_decoding
from dlprof_jupyter.torch_compat.trees import tensors_in

_SIZES_AN_OCTAVE = 3
_MOST_CHOSEN, _MOST_REPEATS = 4, 8
_LEAST_SHARE, _MOST_DECODED = 0.15, 12
_MOST_SPREAD, _MOST_SPREAD_BYTES = 48, 1 << 27
# A backward pass costs about two forward ones.
_WITH_BACKWARD = 3


class Kind(NamedTuple):
    trains: bool
    with_grad: bool
    path: str
    decodes: bool
    size: int
    """The logarithm of the largest input's, rounded."""

    @staticmethod
    def of(path: str, module: nn.Module, arguments: Any) -> "Kind":
        largest = max((one.numel() for one in tensors_in(arguments)), default=0)
        size = round(_SIZES_AN_OCTAVE * math.log2(max(1, largest)))
        return Kind(module.training, torch.is_grad_enabled(), path, is_decoding(arguments), size)


@dataclass
class Batches:
    """Those of one kind."""

    example: Round = field(default_factory=list)
    forward_seconds: list[float] = field(default_factory=list)

    @property
    def each_seconds(self) -> float:
        trains = any(call.gradients for call in self.example)
        # The first may have met cold caches.
        return statistics.median_low(self.forward_seconds) * (_WITH_BACKWARD if trains else 1)

    @property
    def seconds(self) -> float:
        return self.each_seconds * len(self.forward_seconds)


class Spread:
    """Evenly spaced calls of one module, however many more will come."""

    def __init__(self) -> None:
        self.calls: list[KeptCall] = []
        self._seen, self._every = 0, 1

    def note(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._seen % self._every:
            self.calls.append(KeptCall(module, args, kwargs))
            is_large = sum(one.arguments.bytes for one in self.calls) > _MOST_SPREAD_BYTES
            if len(self.calls) > _MOST_SPREAD or (is_large and len(self.calls) > 2):
                self.calls, self._every = self.calls[::2], 2 * self._every
        self._seen += 1


def representative(kinds: dict[Kind, Batches], most_seconds: float) -> list[Batches]:
    """Each choice stands for an equal share of the time, so a quick one is repeated."""
    roles: dict[tuple[str, bool], dict[Kind, Batches]] = defaultdict(dict)
    for kind, batches in kinds.items():
        if batches.example:
            roles[kind.path, kind.decodes][kind] = batches
    if any(decodes for _, decodes in roles):
        return _one_for_each(list(roles.values()))
    ordered = [kinds[kind] for kind in sorted(kinds) if kinds[kind].example]
    ends = list(accumulate(one.seconds for one in ordered))

    def chosen(count: int) -> list[Batches]:
        middles = ((n + 0.5) / count * ends[-1] for n in range(count))
        picks = [ordered[sum(end < middle for end in ends)] for middle in middles]
        longest = max(one.each_seconds for one in picks)
        if all(one is picks[0] for one in picks):
            return picks[:1]
        repeats = (
            min(_MOST_REPEATS, round(longest / max(one.each_seconds, 1e-9))) for one in picks
        )
        return [one for one, times in zip(picks, repeats, strict=True) for _ in range(times)]

    choices = [chosen(count) for count in range(_MOST_CHOSEN, 0, -1)]
    fitting = (one for one in choices if sum(b.each_seconds for b in one) <= most_seconds)
    return next(fitting, choices[-1])


def _one_for_each(roles: list[dict[Kind, Batches]]) -> list[Batches]:
    """Reading a prompt and decoding gain from different remedies, so the step must have both."""
    seconds = [sum(one.seconds for one in role.values()) for role in roles]
    picks = [
        (max(role.values(), key=lambda one: one.seconds), time)
        for role, time in zip(roles, seconds, strict=True)
        if time >= _LEAST_SHARE * sum(seconds)
    ]
    calls = [time / max(one.each_seconds, 1e-9) for one, time in picks]
    repeats = (min(_MOST_DECODED, round(count / min(calls))) for count in calls)
    return [one for (one, _), times in zip(picks, repeats, strict=True) for _ in range(times)]
