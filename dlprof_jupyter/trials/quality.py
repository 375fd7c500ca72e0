"""The user's own score, which a faster way has to keep."""

import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from dlprof_jupyter.base.errors import ArgumentError

_USUAL_LOSS = 0.01


def check_quality(quality: Any, max_loss: Any) -> None:
    if quality is not None and not callable(quality):
        kind = type(quality).__name__
        raise ArgumentError(f"quality must be a function that returns a score, not a {kind}.")
    if max_loss is None:
        return
    if quality is None:
        raise ArgumentError("max_loss limits the loss of a score, so it needs quality.")
    if isinstance(max_loss, bool) or not isinstance(max_loss, Real) or not float(max_loss) >= 0:
        raise ArgumentError(f"max_loss must be a number from 0 up, not {max_loss!r}.")


def score_of(quality: Callable[..., Any], subject: Any) -> float:
    """The function gets `subject` if it needs an argument."""
    try:
        inspect.signature(quality).bind()
    except (TypeError, ValueError):
        score = quality(subject)
    else:
        score = quality()
    try:
        return float(score)
    except (TypeError, ValueError, RuntimeError):
        raise ArgumentError(f"quality must return one number, not {score!r:.80}.") from None


def lowest_kept(original: float, max_loss: float | None) -> float:
    if not math.isfinite(original):
        raise ArgumentError(f"quality gives {original} before anything is changed.")
    loss = _USUAL_LOSS * abs(original) if max_loss is None else max_loss
    # A loss of exactly one sample in a hundred must not fail by rounding.
    return original - loss * (1 + 1e-6)
