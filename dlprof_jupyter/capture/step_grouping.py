"""Groups a finished run's segments into steps.

Whether a pass without gradients is a teacher's or a validation shows only in hindsight: what comes
with nearly every update is part of the step.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dlprof_jupyter.analysis.step_ends import closing_updates

RECORDED, COMPILED, BACKWARD = 1, 2, 4
TRAINABLE = 8
"""A model ran in training mode with autograd on."""
FETCHED = 16
EVALUATES = 32
"""A model that is also run in training mode ran in evaluation mode."""
SAME_INPUT = 64
"""Its model was given the very tensor that the last segment's was."""
GOES_ON = 128
"""It calls another model after one that ran without autograd."""

_VALIDATION = EVALUATES | FETCHED
# With a single update there is no pattern to go by.
_MOST_UNPROVEN_PASSES = 4
_MOST_VIEWS_OF_A_BATCH = 3


class Segments(NamedTuple):
    """Stretches with at most one call of each model, one backward pass and one update."""

    begin: np.ndarray
    """The first fetch or model call."""
    end: np.ndarray
    flags: np.ndarray
    model: np.ndarray
    samples: np.ndarray
    optimizer: np.ndarray
    """Like `model` and `samples`, 0 for none."""

    def having(self, flags: int) -> np.ndarray:
        return np.asarray(self.flags & flags != 0)


class Steps(NamedTuple):
    start: np.ndarray
    length: np.ndarray
    trains: np.ndarray
    recorded: np.ndarray
    compiled: np.ndarray
    samples: np.ndarray
    first_input: np.ndarray


def steps_of(segments: Segments) -> Steps:
    """Optimizers that replace one another must have one number."""
    backward, count = segments.having(BACKWARD), len(segments.end)
    roles = segments.optimizer if segments.optimizer.any() else backward.astype(int)
    updates, place = np.flatnonzero(roles), np.arange(count)
    finished = place <= (updates[-1] if len(updates) else -1)
    working = backward | (roles > 0) | (_keeps_its_graph(segments) & finished)
    closers = closing_updates(
        updates, roles[updates], (segments.model[updates] > 0) | backward[updates]
    )
    # Each segment is labelled with one segment of its step.
    labels = np.append(closers, -1)[np.searchsorted(closers, place)]
    alone = ~working
    for passes, owner in _passes_in_steps(segments, working & finished, roles, labels):
        alone[passes], labels[passes] = False, labels[owner]
    goes_on = segments.having(GOES_ON) & np.roll(alone, 1)
    labels[alone] = np.maximum.accumulate(np.where(goes_on, 0, place))[alone]

    opens = (alone & ~goes_on) | (place == 0)
    starts = np.where(opens, segments.begin, np.roll(segments.end, 1))
    kept = np.flatnonzero(labels >= 0)
    order = kept[np.argsort(labels[kept], kind="stable")]
    edges = np.flatnonzero(np.diff(labels[order], prepend=-1))
    firsts = order[edges]
    samples = segments.samples[firsts]
    bounds = np.append(edges, len(order))
    for step in np.flatnonzero((np.diff(bounds) > 1) & ~alone[firsts]):
        members = order[bounds[step] : bounds[step + 1]]
        samples[step] = _samples(segments, members[working[members]].tolist(), roles)
    steps = Steps(
        start=starts[firsts],
        length=np.add.reduceat((segments.end - starts)[order], edges),
        trains=~alone[firsts],
        recorded=np.logical_and.reduceat(segments.having(RECORDED)[order], edges),
        compiled=np.logical_or.reduceat(segments.having(COMPILED)[order], edges),
        samples=samples,
        first_input=segments.begin[firsts],
    )
    by_time = np.argsort(firsts)
    return Steps(*(column[by_time] for column in steps))


def _keeps_its_graph(segments: Segments) -> np.ndarray:
    """A batch that is dropped for the next one with no backward pass is only evaluated."""
    fetched = segments.having(FETCHED)
    return np.asarray(segments.having(TRAINABLE) & ~(fetched & np.roll(fetched, -1)))


def _passes_in_steps(
    segments: Segments, working: np.ndarray, roles: np.ndarray, labels: np.ndarray
) -> Iterator[tuple[list[int], int]]:
    """Passes without a backward pass that are part of a step, each with a segment of that step."""
    at = np.flatnonzero(working)
    if not len(at) or len(at) == len(working):
        return
    before = np.append(-1, at[:-1])
    updates = np.flatnonzero(roles)
    parts = zip(
        segments.model[at].tolist(),
        roles[updates[np.searchsorted(updates, at)]].tolist(),
        ((before < 0) | (roles[before] > 0)).tolist(),
        strict=True,
    )
    gaps: dict[tuple[int, int, bool], list[range]] = defaultdict(list)
    for part, last, this in zip(parts, before.tolist(), at.tolist(), strict=True):
        gaps[part].append(range(last + 1, this))
    flags = segments.flags.tolist()
    tail = range(at[-1] + 1, len(flags))

    def unless_validation(passes: range) -> list[int]:
        return [n for n in passes if not flags[n] & _VALIDATION]

    for like in gaps.values():
        usual, first = _usual_length([len(gap) for gap in like]), len(like[0])
        # What the first step does not begin with, and the run ends with, follows the update.
        is_first = like[0].start == 0
        # Passes before an update are a validation only if they usually show both signs of one.
        validations = sum(flags[gap[-1]] & _VALIDATION == _VALIDATION for gap in like if gap)
        trusted = first > 0 and 2 * validations < len(like)
        after = max(0, usual - first) if is_first and tail else 0
        for gap in like:
            following = gap[:after] if gap.start else gap[:0]
            if following:
                yield unless_validation(following), gap.start - 1
            if not (rest := gap[len(following) :]):
                continue
            if gap.start and labels[gap.start - 1] == labels[gap.stop]:
                yield unless_validation(rest), gap.stop
            leading = rest[max(0, len(rest) - usual + after) :]
            yield list(leading) if trusted else unless_validation(leading), gap.stop
            yield [n for n in _on_its_batch(rest, flags) if not flags[n] & EVALUATES], gap.stop
        if after:
            yield unless_validation(tail[:after]), at[-1]


def _usual_length(lengths: list[int]) -> int:
    if len(lengths) == 1:
        return lengths[0] if lengths[0] <= _MOST_UNPROVEN_PASSES else 0
    later = lengths[1:]
    commonest, times = Counter(later).most_common(1)[0]
    if 2 * times > len(later):
        return commonest
    # Rollouts or generated text of varying length come with every step too.
    return 0 if 2 * later.count(0) >= len(later) else 4 * int(np.median(later))


def _on_its_batch(passes: range, flags: list[int]) -> range:
    """The last passes, as far as they work on the batch that is trained on next."""
    if flags[passes.stop] & FETCHED:
        return passes[:0]
    fetch = next((n for n in reversed(passes) if flags[n] & FETCHED), None)
    if fetch is not None:
        return range(fetch, passes.stop)
    return passes if len(passes) == 1 and flags[passes.stop] & SAME_INPUT else passes[:0]


def _samples(segments: Segments, members: list[int], roles: np.ndarray) -> int:
    """Micro-batches add up. Later updates, and other models, go over the same batch again."""
    total = model = 0
    calls: list[int] = []
    for n in members:
        flags = segments.flags[n]
        if segments.model[n] and not (calls and flags & SAME_INPUT):
            calls.append(n)
        if calls and (flags & BACKWARD or (roles[n] and not model)):
            model = model or segments.model[calls[0]]
            if segments.model[calls[0]] == model:
                sizes = set(segments.samples[calls].tolist())
                # Many calls may be a sequence's items or a batch's parts; a few are its views.
                are_views = len(calls) <= _MOST_VIEWS_OF_A_BATCH and sizes != {1}
                if 0 in sizes or len(sizes) > 1 or not (len(calls) == 1 or are_views):
                    return 0
                total += sizes.pop()
            calls = []
        if roles[n] and total:
            break
    return total
