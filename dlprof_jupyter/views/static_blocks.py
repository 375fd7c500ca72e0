"""A view's blocks as a cell's output: plain text, or HTML with no script.

Charts, choices, links and actions need the panel, and are left out.
"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from jinja2 import Environment, PackageLoader
from msgspec import Struct

from dlprof_jupyter.base.units import counted
from dlprof_jupyter.views.blocks import Block, Code, Figures, Heading, Row, Table, Text
from dlprof_jupyter.views.headlines import shortened

_MOST_ROWS, _LONGEST_CELL, _PARAGRAPH_WIDTH = 40, 160, 97


class Shares(Struct, tag="shares"):
    """The parts of a whole: a coloured bar, or in text a table."""

    titles: tuple[str, str]
    parts: list[tuple[str, str, float, str]]
    """Name, colour, percentage and text."""


class Ranking(Struct, tag="ranking"):
    title: str
    items: list[tuple[str, str, str]]
    """Each one's title, a remark on it, and a paragraph."""


class Footnotes(Struct, tag="footnotes"):
    lines: list[str]


StaticBlock = Block | Shares | Ranking | Footnotes
"""The panel draws none of the last three."""


@cache
def templates() -> Environment:
    loader = PackageLoader("dlprof_jupyter.views")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    # Bokeh's JSON defines each model where it first appears, so the order of keys must stay.
    environment.policies["json.dumps_kwargs"] = {"sort_keys": False}
    return environment


def blocks_as_text(blocks: Iterable[StaticBlock]) -> str:
    paragraphs = ("\n".join(_printable(line) for line in _lines_of(block)) for block in blocks)
    return "\n\n".join(filter(None, paragraphs))


def blocks_as_html(blocks: Iterable[StaticBlock]) -> str:
    tagged = [(block.__struct_config__.tag, block) for block in blocks]
    return templates().get_template("blocks.html").render(blocks=tagged, rows_of=_rows_of)


def _lines_of(block: StaticBlock) -> Iterator[str]:
    grid: list[Sequence[str]]
    match block:
        case Text(tone="warning"):
            yield from f"Warning: {block.text}".split("\n")
        case Text() | Heading():
            yield from block.text.split("\n")
        case Code():
            yield from textwrap.indent(block.code.rstrip(), "    ").split("\n")
        case Figures():
            yield from filter(None, [block.title])
            grid = [(one.label, one.value, one.hint) for one in block.figures]
            yield from _aligned(grid, [False, True, False])
        case Shares():
            grid = [(name, text) for name, _, _, text in block.parts]
            yield from _aligned([block.titles, *grid], [False, True])
        case Ranking():
            yield block.title
            for number, (title, remark, text) in enumerate(block.items, 1):
                yield f"{number}. {title} ({remark})"
                yield from (f"   {line}" for line in textwrap.wrap(text, _PARAGRAPH_WIDTH))
        case Footnotes():
            yield from block.lines
        case Table():
            yield from filter(None, [block.title, block.caption])
            rows, left_out = _rows_of(block)
            grid = [[column.title for column in block.columns]]
            grid += [["  " * depth + first, *rest] for depth, (first, *rest) in rows]
            yield from _aligned(grid, [column.numeric for column in block.columns])
            yield from filter(None, [left_out])


def _aligned(grid: Sequence[Sequence[str]], numeric: Sequence[bool]) -> Iterator[str]:
    widths = [max(map(len, texts)) for texts in zip(*grid, strict=False)]
    for texts in grid:
        yield "  ".join(
            text.rjust(width) if to_right else text.ljust(width)
            for text, width, to_right in zip(texts, widths, numeric, strict=False)
        ).rstrip()


def _rows_of(table: Table) -> tuple[list[tuple[int, list[str]]], str]:
    """The depth and texts of each row shown, and a note of how many are not."""
    rows = list(_flattened(table.rows))
    if table.folded or len(rows) > _MOST_ROWS:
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
