"""The view of a comparison."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from dlprof_jupyter.analysis.comparison import ComparisonData
from dlprof_jupyter.base.units import count, counted, duration, is_known, percent
from dlprof_jupyter.views.blocks import (
    Block,
    Chart,
    Columns,
    Figure,
    Figures,
    Row,
    Text,
    ViewOptions,
    row_of,
    table_of,
)
from dlprof_jupyter.views.charts import Bar, bar_chart
from dlprof_jupyter.views.costliest import plain_name
from dlprof_jupyter.views.headlines import shortened
from dlprof_jupyter.views.static_blocks import Footnotes, StaticBlock
from dlprof_jupyter.views.summary import BRIEF_ROWS, MOST_NOTES, brief_table
from dlprof_jupyter.views.theme import colour_of

_BARS, _MOST_ROWS = 6, 200
_BASES = {
    "step": "per step",
    "sample": "per sample",
    "run": "in all",
    "library": "in oneDNN and MKL",
}
_LEVEL_TITLES = {
    "phase": "Phases",
    "module": "Modules",
    "operator": "Operators",
    "primitive": "oneDNN and MKL",
    "kernel": "GPU kernels",
}
_AGREEING = 1.1


def differences(comparison: ComparisonData, options: ViewOptions) -> Iterator[Block]:
    yield Text(_verdict(comparison), "verdict")
    for setting in _changed_settings(comparison):
        yield Text(f"Changed {setting}", "warning")
    yield Figures("", _key_figures(comparison))
    by_level = _levels(comparison)
    basis = _BASES[comparison.basis]
    for title, rows in by_level:
        caption = f"Difference {basis}; bars to the right are slower."
        yield Chart(title, caption, bar_chart(_bars(rows), options.dark))
    totals = (comparison.difference_ms, comparison.a_ms, comparison.b_ms)
    table = [
        _row(f"By {title[0].lower()}{title[1:]}", totals, "", _members(rows))
        for title, rows in by_level
    ]
    caption = f"Each group adds up to the difference {basis}."
    yield table_of("All changes", caption, _columns("Name"), table)
    yield from map(Text, comparison.notes)


def summary(comparison: ComparisonData) -> Iterator[StaticBlock]:
    yield Text(_verdict(comparison), "verdict")
    yield Figures("", _key_figures(comparison))
    for title, rows in _levels(comparison):
        top = rows[(rows["a_ms"] != 0) | (rows["b_ms"] != 0)].head(BRIEF_ROWS).itertuples()
        values = ((_row_name(r), r.difference_ms, r.a_ms, r.b_ms, _row_change(r)) for r in top)
        yield brief_table(_columns(title), values)
    settings = _changed_settings(comparison)[:MOST_NOTES]
    yield Footnotes([*(f"Changed {setting}." for setting in settings), *comparison.notes])


def _bars(rows: pd.DataFrame) -> list[Bar]:
    row: Any
    bars = []
    for row in rows[rows["difference_ms"] != 0].head(_BARS).itertuples():
        tooltip = f"{duration(row.a_ms)} → {duration(row.b_ms)} {_row_change(row)}"
        segment = (row.difference_ms, colour_of(row.phase), tooltip)
        bars.append(Bar(plain_name(_row_name(row)), _signed(row.difference_ms), [segment]))
    return bars


def _members(rows: pd.DataFrame) -> list[Row]:
    members = [
        _row(
            _row_name(row),
            (row.difference_ms, row.a_ms, row.b_ms),
            f"{_row_change(row)} {shortened(row.detail, 200)}".strip(),
            [],
        )
        for row in rows.head(_MOST_ROWS).itertuples()
    ]
    if len(rest := rows.iloc[_MOST_ROWS:]):
        sums = tuple(rest[["difference_ms", "a_ms", "b_ms"]].sum())
        members.append(_row(f"({len(rest):,} more)", sums, "", []))
    return members


def _columns(title: str) -> Columns:
    sides = dict.fromkeys(("Reference", "Compared"), duration)
    return {title: None, "Difference": _signed, **sides, "Change": None}


def _row(name: str, times: tuple[Any, ...], change: str, children: list[Row]) -> Row:
    return row_of(_columns("Name"), (shortened(name, 300), *times, change), children)


def _signed(ms: float) -> str:
    return duration(ms, signed=True)


def _verdict(comparison: ComparisonData) -> str:
    """The totals include warm-up, so the median step is named too where it tells another story."""
    a, b = comparison.a_median_ms, comparison.b_median_ms
    if comparison.basis != "step" or not (a and b and comparison.a_ms and comparison.b_ms):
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
        return f"{names[0]} and {names[1]} both take {duration(a)} {_BASES[comparison.basis]}."
    sentence = (
        f"{names[0]} takes {duration(b)} {_BASES[comparison.basis]}, "
        f"{percent(abs(difference), a)} {'more' if difference > 0 else 'less'} than {names[1]}"
    )
    table = comparison.table
    level = "primitive" if comparison.basis == "library" else "operator"
    rows = table[(table["level"] == level) & (table["difference_ms"] * difference > 0)]
    if rows.empty:
        return f"{sentence}."
    top = next(rows.itertuples())
    change = duration(top.difference_ms, signed=True)
    return f"{sentence}; the largest part is {shortened(_row_name(top))}, {change}."


def _key_figures(comparison: ComparisonData) -> list[Figure]:
    sides = (
        ("Reference", comparison.a_ms, comparison.a_median_ms),
        ("Compared", comparison.b_ms, comparison.b_median_ms),
    )
    figures = []
    for (role, ms, median), name, extent in zip(
        sides, comparison.names, comparison.extents, strict=True
    ):
        hints = [_BASES[comparison.basis]]
        if comparison.basis != "run" and is_known(extent.wall_ms):
            hints.append(f"wall time {duration(extent.wall_ms)}")
        if extent.steps:
            hints.append(counted(extent.steps, "step"))
        if extent.samples:
            hints.append(counted(extent.samples, "sample"))
        if median:
            hints.append(f"median step {duration(median)}")
        figures.append(Figure(f"{role}: {shortened(name)}", duration(ms), ", ".join(hints)))
    return figures


def _changed_settings(comparison: ComparisonData) -> list[str]:
    return [
        f"{str(row.setting).replace('_threads', '-op threads')}: "
        f"{shortened(row.a)} → {shortened(row.b)}"
        for row in comparison.settings.itertuples()
    ]


def _levels(comparison: ComparisonData) -> list[tuple[str, pd.DataFrame]]:
    table = comparison.table
    found = [(title, table[table["level"] == level]) for level, title in _LEVEL_TITLES.items()]
    return [(title, rows) for title, rows in found if len(rows)]


def _row_name(row: Any) -> str:
    if row.phase in ("", row.name):
        return str(row.name)
    return f"{row.name} ({row.phase.replace('_', ' ')})"


def _row_change(row: Any) -> str:
    described = {
        "calls": f"calls {count(row.a_calls)} → {count(row.b_calls)}",
        "share": f"share {percent(row.a_share)} → {percent(row.b_share)}",
    }
    return ", ".join(described.get(change, change) for change in row.changes)
