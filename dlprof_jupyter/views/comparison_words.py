"""A comparison in words."""

from typing import Any

import pandas as pd

from dlprof_jupyter.analysis.comparison import ComparisonData
from dlprof_jupyter.base.units import count, duration, percent
from dlprof_jupyter.views.blocks import Figure
from dlprof_jupyter.views.headlines import shortened

BASES = {"step": "per step", "run": "in all", "library": "in oneDNN and MKL"}
LEVEL_TITLES = {
    "phase": "Phases",
    "module": "Modules",
    "operator": "Operators",
    "primitive": "oneDNN and MKL",
    "kernel": "GPU kernels",
}
_AGREEING = 1.1


def verdict(comparison: ComparisonData) -> str:
    """The totals include warm-up, so the median step is named too where it tells another story."""
    a, b = comparison.a_median_ms, comparison.b_median_ms
    if not (a and b and comparison.a_ms and comparison.b_ms):
        return _of_totals(comparison)
    if 1 / _AGREEING < (b / a) / (comparison.b_ms / comparison.a_ms) < _AGREEING:
        return _of_totals(comparison)
    change = (
        f"{percent(abs(b - a), a)} {'longer' if b > a else 'shorter'}" if a != b else "the same"
    )
    return (
        f"The median step is {change}: {duration(a)} → {duration(b)}. "
        f"With warm-up and all else, {_of_totals(comparison)}"
    )


def _of_totals(comparison: ComparisonData) -> str:
    a, b, difference = comparison.a_ms, comparison.b_ms, comparison.difference_ms
    names = [shortened(name) for name in reversed(comparison.names)]
    if difference == 0:
        return f"{names[0]} and {names[1]} both take {duration(a)} {BASES[comparison.basis]}."
    sentence = (
        f"{names[0]} takes {duration(b)} {BASES[comparison.basis]}, "
        f"{percent(abs(difference), a)} {'more' if difference > 0 else 'less'} than {names[1]}"
    )
    table = comparison.table
    level = "primitive" if comparison.basis == "library" else "operator"
    rows = table[(table["level"] == level) & (table["difference_ms"] * difference > 0)]
    if rows.empty:
        return f"{sentence}."
    top = next(rows.itertuples())
    change = duration(top.difference_ms, signed=True)
    return f"{sentence}; the largest part is {shortened(row_name(top))}, {change}."


def key_figures(comparison: ComparisonData) -> list[Figure]:
    sides = (
        ("Reference", comparison.names[0], comparison.a_ms, comparison.a_median_ms),
        ("Compared", comparison.names[1], comparison.b_ms, comparison.b_median_ms),
    )
    return [
        Figure(
            f"{role}: {shortened(name)}",
            duration(ms),
            BASES[comparison.basis] + (f", median step {duration(median)}" if median else ""),
        )
        for role, name, ms, median in sides
    ]


def changed_settings(comparison: ComparisonData) -> list[str]:
    return [
        f"{str(row.setting).replace('_threads', '-op threads')}: "
        f"{shortened(row.a)} → {shortened(row.b)}"
        for row in comparison.settings.itertuples()
    ]


def levels(comparison: ComparisonData) -> list[tuple[str, pd.DataFrame]]:
    table = comparison.table
    found = [(title, table[table["level"] == level]) for level, title in LEVEL_TITLES.items()]
    return [(title, rows) for title, rows in found if len(rows)]


def row_name(row: Any) -> str:
    if row.phase in ("", row.name):
        return str(row.name)
    return f"{row.name} ({row.phase.replace('_', ' ')})"


def row_change(row: Any) -> str:
    described = {
        "calls": f"calls {count(row.a_calls)} → {count(row.b_calls)}",
        "share": f"share {percent(row.a_share)} → {percent(row.b_share)}",
    }
    return ", ".join(described.get(change, change) for change in row.change.split(", "))
