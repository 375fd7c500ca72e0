"""A view's blocks as a cell's output: plain text, or HTML with no script.

Charts, choices, links and actions need the panel, and are left out.
"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from dlprof_jupyter.base.units import counted
from dlprof_jupyter.views.blocks import Block, Code, Figures, Heading, Row, Table, Text
from dlprof_jupyter.views.headlines import shortened
from dlprof_jupyter.views.summary import templates

_MOST_ROWS, _LONGEST_CELL = 40, 160


def blocks_as_text(blocks: Iterable[Block]) -> str:
    paragraphs = ("\n".join(_printable(line) for line in _lines_of(block)) for block in blocks)
    return "\n\n".join(filter(None, paragraphs))


def blocks_as_html(blocks: Iterable[Block]) -> str:
    tagged = [(block.__struct_config__.tag, block) for block in blocks]
    return templates().get_template("blocks.html").render(blocks=tagged, rows_of=_rows_of)


def _lines_of(block: Block) -> Iterator[str]:
    match block:
        case Text(tone="warning"):
            yield from f"Warning: {block.text}".split("\n")
        case Text() | Heading():
            yield from block.text.split("\n")
        case Code():
            yield from textwrap.indent(block.code.rstrip(), "    ").split("\n")
        case Figures():
            yield from filter(None, [block.title])
            for figure in block.figures:
                hint = f" ({figure.hint})" if figure.hint else ""
                yield f"{figure.label}: {figure.value}{hint}"
        case Table():
            yield from _table_lines(block)


def _table_lines(table: Table) -> Iterator[str]:
    yield from filter(None, [table.title, table.caption])
    rows, left_out = _rows_of(table)
    grid = [[column.title for column in table.columns]]
    grid += [["  " * depth + first, *rest] for depth, (first, *rest) in rows]
    widths = [max(map(len, texts)) for texts in zip(*grid, strict=False)]
    for texts in grid:
        yield "  ".join(
            text.rjust(width) if column.numeric else text.ljust(width)
            for text, width, column in zip(texts, widths, table.columns, strict=False)
        ).rstrip()
    yield from filter(None, [left_out])


def _rows_of(table: Table) -> tuple[list[tuple[int, list[str]]], str]:
    """The depth and texts of each row shown, and a note of how many are not."""
    rows = list(_flattened(table.rows))
    if len(rows) > _MOST_ROWS:
        rows = [(0, row) for row in table.rows]
    more = len(rows) - _MOST_ROWS
    shown = [
        (depth, [shortened(text, _LONGEST_CELL) for _, text in row.cells])
        for depth, row in rows[:_MOST_ROWS]
    ]
    return shown, f"… and {counted(more, 'more row')}" if more > 0 else ""


def _flattened(rows: Sequence[Row], depth: int = 0) -> Iterator[tuple[int, Row]]:
    for row in rows:
        yield depth, row
        yield from _flattened(row.children, depth + 1)


def _printable(line: str) -> str:
    """A name must not be able to send the terminal an escape sequence."""
    return "".join(letter if letter.isprintable() else " " for letter in line)
