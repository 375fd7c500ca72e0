"""The view of a comparison."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from dlprof_jupyter.analysis.comparison import ComparisonData
from dlprof_jupyter.base.units import duration
from dlprof_jupyter.views import comparison_words as words
from dlprof_jupyter.views.blocks import (
    Block,
    Chart,
    Column,
    Figures,
    Row,
    Table,
    Text,
    ViewOptions,
    number_cell,
    text_cell,
)
from dlprof_jupyter.views.charts import Bar, bar_chart
from dlprof_jupyter.views.headlines import shortened
from dlprof_jupyter.views.rankings import plain_name
from dlprof_jupyter.views.static_blocks import Footnotes, StaticBlock
from dlprof_jupyter.views.summary import BRIEF_ROWS, MOST_NOTES, brief_table
from dlprof_jupyter.views.theme import colour_of

_BARS, _MOST_ROWS = 6, 200


def differences(comparison: ComparisonData, options: ViewOptions) -> Iterator[Block]:
    yield Text(words.verdict(comparison), "verdict")
    for setting in words.changed_settings(comparison):
        yield Text(f"Changed {setting}", "warning")
    yield Figures("", words.key_figures(comparison))
    levels = words.levels(comparison)
    basis = words.BASES[comparison.basis]
    for title, rows in levels:
        caption = f"Difference {basis}; bars to the right are slower."
        yield Chart(title, caption, bar_chart(_bars(rows), options.dark))
    columns = [
        Column("Name", numeric=False, essential=True),
        Column("Difference", essential=True),
        *map(Column, ("Reference", "Compared")),
        Column("Change", numeric=False),
    ]
    totals = (comparison.difference_ms, comparison.a_ms, comparison.b_ms)
    table = [
        _row(f"By {title[0].lower()}{title[1:]}", totals, "", _members(rows))
        for title, rows in levels
    ]
    yield Table("All changes", f"Each group adds up to the difference {basis}.", columns, table)
    yield from map(Text, comparison.notes)


def summary(comparison: ComparisonData) -> Iterator[StaticBlock]:
    yield Text(words.verdict(comparison), "verdict")
    yield Figures("", words.key_figures(comparison))
    row: Any
    for title, rows in words.levels(comparison):
        texts = []
        for row in rows[(rows["a_ms"] != 0) | (rows["b_ms"] != 0)].head(BRIEF_ROWS).itertuples():
            times = _signed(row.difference_ms), duration(row.a_ms), duration(row.b_ms)
            texts.append((words.row_name(row), *times, words.row_change(row)))
        table = brief_table((title, "Difference", "Reference", "Compared", "Change"), texts)
        table.columns[-1].numeric = False
        yield table
    settings = words.changed_settings(comparison)[:MOST_NOTES]
    yield Footnotes([*(f"Changed {setting}." for setting in settings), *comparison.notes])


def _bars(rows: pd.DataFrame) -> list[Bar]:
    row: Any
    bars = []
    for row in rows[rows["difference_ms"] != 0].head(_BARS).itertuples():
        tooltip = f"{duration(row.a_ms)} → {duration(row.b_ms)} {words.row_change(row)}"
        segment = (row.difference_ms, colour_of(row.phase), tooltip)
        bars.append(Bar(plain_name(words.row_name(row)), _signed(row.difference_ms), [segment]))
    return bars


def _members(rows: pd.DataFrame) -> list[Row]:
    members = [
        _row(
            words.row_name(row),
            (row.difference_ms, row.a_ms, row.b_ms),
            f"{words.row_change(row)} {shortened(row.detail, 200)}".strip(),
            [],
        )
        for row in rows.head(_MOST_ROWS).itertuples()
    ]
    if len(rest := rows.iloc[_MOST_ROWS:]):
        sums = tuple(rest[["difference_ms", "a_ms", "b_ms"]].sum())
        members.append(_row(f"({len(rest):,} more)", sums, "", []))
    return members


def _row(name: str, times: tuple[Any, ...], change: str, children: list[Row]) -> Row:
    sides = [number_cell(ms, duration) for ms in times[1:]]
    cells = [text_cell(shortened(name, 300)), number_cell(times[0], _signed), *sides]
    return Row([*cells, text_cell(change)], children)


def _signed(ms: float) -> str:
    return duration(ms, signed=True)
