"""How much of a model's quality lower precision costs, by a measure that suits each output."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import log_softmax

from dlprof_jupyter.optimization.changes import Call, Changes, Depth, Handler
from dlprof_jupyter.optimization.outcomes import Loss
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.torch_compat.trees import leaves_by_path
from dlprof_jupyter.trials.sketches import gap_between

Rows = NDArray[np.float32]
Answers = dict[tuple[str, int], list[Rows]]
"""Some rows of each call's output, by its name and its number of axes."""

_VALUES_A_CALL, _MOST_CALLS = 1 << 18, 128
_MOST_LOST, _USUAL_DIFFERENCE = 0.01, 0.05
# Labels and directions alone would not show outputs that have grown or shrunk.
_LARGEST_DIFFERENCE = 0.15
_ENOUGH_LABELS, _SMALLEST_VOCABULARY = 100, 1000
_VECTORS = re.compile(r"hidden_state|embed|pooler")


class Fidelity(NamedTuple):
    loss: Loss
    is_conclusive: bool
    """Otherwise the outputs also have to stay within the usual tolerance."""


def answers_of(subject: Subject, entries: Sequence[str]) -> Answers:
    """In a worker. In generation, each call gets the original's tokens, whatever it answers."""
    answers: Answers = defaultdict(list)
    with Changes() as watching:
        for path in entries:
            watching.handle(subject.module(path), _Noting, "answers", (path, answers))
        subject.run_widely()
    return dict(answers)


class _Noting(Handler):
    depth = Depth.OBSERVER

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        (module, answers), outputs = self.options["answers"], proceed(*args, **kwargs)
        for path, one in leaves_by_path(outputs):
            if isinstance(one, torch.Tensor) and not (one.is_nested or one.is_complex()):
                some = answers[module + path, one.ndim]
                if len(some) < _MOST_CALLS and one.numel():
                    rows = one.detach().reshape(-1, one.shape[-1] if one.ndim else 1)
                    some.append(rows[:: rows.numel() // _VALUES_A_CALL | 1].float().numpy().copy())
        return outputs


def fidelity_of(reference: Answers, candidate: Answers) -> Fidelity | None:
    """Going by the output that is nearest to its limit. None if no output can be compared."""
    found: list[Fidelity] = []
    for (name, axes), ours in reference.items():
        theirs = candidate.get((name, axes), [])
        if ours and [one.shape for one in ours] == [one.shape for one in theirs]:
            found += _measures(name, axes, ours, theirs)
        elif ours:
            found.append(Fidelity(Loss("difference", math.inf, _USUAL_DIFFERENCE), False))
    if not found:
        return None
    failed = [one.loss for one in found if one.is_conclusive and one.loss.excess > 1]
    telling = [one.loss for one in found if one.loss.limit == _MOST_LOST]
    worst = max(failed or telling or [one.loss for one in found], key=lambda one: one.excess)
    return Fidelity(worst, bool(failed) or all(one.is_conclusive for one in found))


def _measures(name: str, axes: int, ours: list[Rows], theirs: list[Rows]) -> Iterator[Fidelity]:
    flat = (np.concatenate([one.ravel() for one in some]) for some in (ours, theirs))
    difference = gap_between(*(one.astype(np.float64) for one in flat)).relative
    width = ours[0].shape[1]
    is_known = width > 1 and all(one.shape[1] == width for one in ours) and axes < 4
    if not is_known or not ("logits" in name or _VECTORS.search(name)):
        yield Fidelity(Loss("difference", difference, _USUAL_DIFFERENCE), False)
        return
    own, other = np.concatenate(ours), np.concatenate(theirs)
    if "logits" in name and axes == 3 and width >= _SMALLEST_VOCABULARY:
        yield Fidelity(
            Loss("rise in perplexity", _rise_in_perplexity(own, other), _MOST_LOST), True
        )
        return
    if "logits" in name:
        flipped = float(np.mean(own.argmax(1) != other.argmax(1)))
        is_enough = len(own) >= _ENOUGH_LABELS or flipped > _MOST_LOST
        yield Fidelity(Loss("labels flipped", flipped, _MOST_LOST), is_enough)
    else:
        cosines = torch.cosine_similarity(torch.from_numpy(own), torch.from_numpy(other))
        lost = 1 - float(cosines[torch.from_numpy(own.any(1))].mean())
        yield Fidelity(Loss("fall in cosine", _number(lost), _MOST_LOST), True)
    yield Fidelity(Loss("difference", difference, _LARGEST_DIFFERENCE), True)


def _rise_in_perplexity(own: Rows, other: Rows) -> float:
    """On text that the original would write, which is the exponential of the divergence."""
    with np.errstate(invalid="ignore"):
        expected, found = log_softmax(own, axis=1), log_softmax(other, axis=1)
        terms = np.where(np.isneginf(expected), 0, np.exp(expected) * (expected - found))
    return math.expm1(min(_number(float(terms.sum(1).mean())), 100))


def _number(loss: float) -> float:
    return math.inf if math.isnan(loss) else max(0, loss)
