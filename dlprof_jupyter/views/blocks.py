"""What a view is made of. The panel and the HTML report draw these with the same code."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from dlprof_jupyter.base.units import is_known

Cell = tuple[float | str | None, str]
"""What to sort by, and what to show."""


class Text(Struct, tag="text"):
    text: str
    tone: Literal["verdict", "note", "warning"] = "note"


class Figure(Struct):
    label: str
    value: str
    hint: str = ""


class Figures(Struct, tag="figures"):
    title: str
    figures: list[Figure]


class Chart(Struct, tag="chart"):
    title: str
    caption: str
    plot: Any
    """A `Drawing`, until `encoded` turns it into JSON."""
    legend: list[tuple[str, str]] = []
    full_width: bool = False


class Column(Struct):
    title: str
    numeric: bool = True
    essential: bool = False
    """Keeps its own column in a narrow panel."""


class Row(Struct, omit_defaults=True):
    cells: list[Cell]
    children: "list[Row]" = []


class Table(Struct, tag="table"):
    title: str
    caption: str
    columns: list[Column]
    rows: list[Row]
    folded: bool = False
    """Under a cell, children are shown only when their row is opened, and never in text."""


class Dropdown(Struct, tag="choice"):
    """Asks for the view again with another value of `ViewOptions.choice`."""

    label: str
    options: list[tuple[int, str]]
    selected: int


class Heading(Struct, tag="heading"):
    text: str


class Code(Struct, tag="code"):
    """Shown with a Copy button."""

    code: str


class Link(Struct, tag="link"):
    """Goes to another tab. It is left out where there is no such tab."""

    label: str
    view: str
    choice: int | None = None


class Action(Struct, tag="action"):
    """A button that asks the kernel to do something to the profile on show."""

    label: str
    action: str


Block = Text | Figures | Chart | Table | Dropdown | Heading | Code | Link | Action


class ViewOptions(Struct, frozen=True):
    dark: bool = False
    choice: int | None = None


def _text_cell(text: Any) -> Cell:
    return (text, text) if isinstance(text, str) else (None, "")


def _number_cell(value: Any, show: Callable[[Any], str]) -> Cell:
    return float(value) if is_known(value) else None, show(value)


Columns = Mapping[str, Callable[[Any], str] | None]
"""By title, how each column's numbers are shown. None stands for text."""


def row_of(columns: Columns, values: Sequence[Any], children: Iterable[Row] = ()) -> Row:
    """Values past the last column are left out."""
    pairs = zip(values, columns.values(), strict=False)
    cells = [_number_cell(value, show) if show else _text_cell(value) for value, show in pairs]
    return Row(cells, list(children))


def table_of(
    title: str,
    caption: str,
    columns: Columns,
    rows: Iterable[Row | Sequence[Any]],
    essential: Container[int] = (0, 1),
) -> Table:
    heads = [Column(name, bool(columns[name]), n in essential) for n, name in enumerate(columns)]
    body = [row if isinstance(row, Row) else row_of(columns, row) for row in rows]
    return Table(title, caption, heads, body)


def first_columns(columns: Columns, count: int | None) -> Columns:
    return dict(list(columns.items())[:count])
