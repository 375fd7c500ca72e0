"""Numbers as people read them."""

import math
from typing import Any

UNKNOWN = "–"


def is_known(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except TypeError:
        return False


def duration(ms: Any, signed: bool = False) -> str:
    if not is_known(ms):
        return UNKNOWN
    if ms == 0:
        return "0 ms"
    sign = "−" if ms < 0 else "+" if signed else ""
    size = abs(ms)
    if size < 0.9995:
        return f"{sign}{_three_digits(size * 1000)} µs"
    if size < 999.5:
        return f"{sign}{_three_digits(size)} ms"
    return f"{sign}{_three_digits(size / 1000)} s"


def percent(part: Any, whole: Any = 1) -> str:
    if not (is_known(part) and is_known(whole) and whole):
        return UNKNOWN
    value = 100 * part / whole
    return "<1%" if 0 < value < 0.5 else ">99%" if 99.5 <= value < 99.999 else f"{value:.0f}%"


def count(value: Any) -> str:
    if not is_known(value):
        return UNKNOWN
    return f"{value:,.0f}" if value == round(value) or value >= 100 else _three_digits(value)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def scaled(value: Any, unit: str) -> str:
    """With a decimal prefix, as in `12.3 MB` or `4.1 GFLOP`."""
    if not is_known(value):
        return UNKNOWN
    for prefix in ("", "k", "M", "G", "T", "P"):
        if abs(value) < 999.5 or prefix == "P":
            break
        value /= 1000
    return f"{_three_digits(value) if prefix else round(value)} {prefix}{unit}"


def giga_per_second(amount: Any, ms: Any) -> float:
    return amount / ms / 1e6 if is_known(amount) and is_known(ms) and amount and ms else math.nan


def rate(value: Any) -> str:
    return _three_digits(value) if is_known(value) else UNKNOWN


def _three_digits(value: float) -> str:
    size = abs(value)
    return f"{value:,.0f}" if size >= 99.95 else f"{value:.{1 if size >= 9.995 else 2}f}"
