"""Checks of numeric arguments, with one wording."""

import numbers
from typing import Any

from dlprof_jupyter.base.errors import ArgumentError


def positive(name: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 < value < 1e18:
        raise ArgumentError(f"{name} must be a positive number, not {value!r:.60}.")
    return float(value)


def whole(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ArgumentError(f"{name} must be a whole number from 1, not {value!r:.60}.")
    return int(value)
