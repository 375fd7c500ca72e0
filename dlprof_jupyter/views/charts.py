"""The kinds of chart: bars, boxes, points, lines, an area and a heat map. Each fills in a frame.

Frames need Bokeh, which takes a second to import, so they are loaded when a chart is made.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dlprof_jupyter.base.units import is_known
from dlprof_jupyter.views.drawing import Drawing, Frame

_BAR_PIXELS, _BOX_PIXELS, _AXIS_PIXELS, _XY_PIXELS = 35, 22, 72, 170
_LINES_PIXELS, _HEAT_ROW_PIXELS, _HEAT_AXIS_PIXELS = 220, 30, 48
_LONGEST_NAME = 200


class Bar(NamedTuple):
    name: str
    value: str
    segments: Sequence[tuple[float, str, str]]
    """The length, colour and tooltip of each part. A negative length points left."""


class Box(NamedTuple):
    left: float
    right: float
    y: float
    name: str
    colour: str
    title: str
    detail: str


class Point(NamedTuple):
    x: float
    y: float
    colour: str
    marker: str
    size: int
    title: str
    detail: str


class Line(NamedTuple):
    xs: Sequence[float]
    ys: Sequence[float]
    colour: str
    lows: Sequence[float] | None = None
    highs: Sequence[float] | None = None
    """With `lows`, a band around the line."""
    dashed: bool = False


class HeatCell(NamedTuple):
    column: str
    row: str
    value: float
    text: str
    detail: str


def bar_chart(bars: Sequence[Bar], dark: bool) -> Drawing:
    parts, names = [], []
    for row, bar in enumerate(bars):
        name, reached = bar.name[:_LONGEST_NAME], 0.0
        names.append((0, 1, row + 0.27, name, bar.value, row + 0.7))
        for length, colour, tooltip in bar.segments:
            parts.append(Box(reached, reached + length, row + 0.68, "", colour, name, tooltip))
            reached += length
    zero = [(row + 0.44, row + 0.92) for row in range(len(bars))]
    ends, rows = [0.0, *(part.right for part in parts)], max(1, len(bars))
    content: dict[str, dict[str, Any]] = {
        "plot": {"height": rows * _BAR_PIXELS},
        "x": {"start": min(ends), "end": max(ends) if any(ends) else 1},
        "y": {"start": rows, "end": 0},
        "marks": _source(Box._fields, parts),
        "names": _source(("left", "right", "y", "name", "value", "value_y"), names),
        "zero": _source(("top", "bottom"), zero if min(ends) < 0 else []),
    }
    from dlprof_jupyter.views import frames

    return Drawing(frames.bars_frame, dark, content)


def box_chart(boxes: Sequence[Box], length_ms: float, dark: bool) -> Drawing:
    """An icicle or a timeline."""
    rows, end = max((box.y for box in boxes), default=0) + 1, max(length_ms, 1e-6)
    content: dict[str, dict[str, Any]] = {
        "plot": {"height": int(rows * _BOX_PIXELS) + _AXIS_PIXELS},
        "x": {"start": 0, "end": end, "bounds": (0, end)},
        "y": {"start": rows - 0.5, "end": -0.5},
        "x axis": {"axis_label": "Time (ms)"},
        "marks": _source(Box._fields, [b._replace(name=b.name[:_LONGEST_NAME]) for b in boxes]),
    }
    from dlprof_jupyter.views import frames

    return Drawing(frames.boxes_frame, dark, content)


def point_chart(points: Sequence[Point], labels: tuple[str, str], dark: bool) -> Drawing:
    from dlprof_jupyter.views import frames

    return _xy_chart(frames.points_frame, _source(Point._fields, points), labels, dark)


def area_chart(
    levels: Sequence[tuple[float, float]], labels: tuple[str, str], dark: bool
) -> Drawing:
    from dlprof_jupyter.views import frames

    return _xy_chart(frames.area_frame, _source(("x", "y"), levels), labels, dark)


def line_chart(
    lines: Sequence[Line],
    points: Sequence[Point],
    labels: tuple[str, str],
    dark: bool,
    log: tuple[bool, bool] = (False, False),
) -> Drawing:
    """Unknown values, and those that a log axis has no place for, are left out."""

    def fits(x: float, y: float) -> bool:
        return all(is_known(v) and (v > 0 or not on) for v, on in zip((x, y), log, strict=True))

    def path(xs: Sequence[float], ys: Sequence[float]) -> list[tuple[float, float]]:
        return [(float(x), float(y)) for x, y in zip(xs, ys, strict=True) if fits(x, y)]

    shapes: dict[str, list[Any]] = {"solid": [], "dashed": [], "bands": []}
    marks = [point for point in points if fits(point.x, point.y)]
    corners = [(point.x, point.y) for point in marks]
    for line in lines:
        paths = {"dashed" if line.dashed else "solid": path(line.xs, line.ys)}
        if line.lows is not None and line.highs is not None:
            paths["bands"] = path(line.xs, line.lows) + path(line.xs, line.highs)[::-1]
        for kind, pairs in paths.items():
            shapes[kind].append(([x for x, _ in pairs], [y for _, y in pairs], line.colour))
            corners += pairs
    xs, ys = [x for x, _ in corners] or [1.0], [y for _, y in corners] or [1.0]
    content: dict[str, dict[str, Any]] = {
        "plot": {"height": _LINES_PIXELS},
        "x": _span(xs, log[0]),
        "y": _span(ys, True) if log[1] else {"start": min(0, *ys), "end": 1.08 * max(ys) or 1},
        "x axis": {"axis_label": labels[0]},
        "y axis": {"axis_label": labels[1]},
        "marks": _source(Point._fields, marks),
        **{kind: _source(("xs", "ys", "colour"), rows) for kind, rows in shapes.items()},
    }
    if not log[0]:
        # There is no such thing as one and a half threads.
        content["x ticks"] = {"min_interval": int(all(x == round(x) for x in xs))}
    from dlprof_jupyter.views import frames

    return Drawing(frames.lines_frame(*log), dark, content)


def heat_map(cells: Sequence[HeatCell], labels: tuple[str, str], dark: bool) -> Drawing:
    """A larger value is a stronger colour. Rows and columns keep the order of first mention."""
    known = [cell.value for cell in cells if is_known(cell.value)]
    low, high = min(known, default=0), max(known, default=0)
    marks = [
        (
            *(cell.column, cell.row, cell.text, cell.detail),
            f"{labels[0]}: {cell.column}, {labels[1]}: {cell.row}",
            0.1 + 0.55 * (cell.value - low) / (high - low or 1) if is_known(cell.value) else 0,
        )
        for cell in cells
    ]
    rows = list(dict.fromkeys(cell.row for cell in cells))
    content: dict[str, dict[str, Any]] = {
        "plot": {"height": len(rows) * _HEAT_ROW_PIXELS + _HEAT_AXIS_PIXELS},
        "x": {"factors": list(dict.fromkeys(cell.column for cell in cells))},
        "y": {"factors": rows[::-1]},
        "x axis": {"axis_label": labels[0]},
        "y axis": {"axis_label": labels[1]},
        "marks": _source(("column", "row", "text", "detail", "title", "strength"), marks),
    }
    from dlprof_jupyter.views import frames

    return Drawing(frames.heat_frame, dark, content)


def rehearsal(dark: bool) -> list[Drawing]:
    """Throwaway charts. Drawing them spares the first overview a cold start on both ends."""
    point = Point(0, 1, "grey", "circle", 1, "", "")
    return [
        bar_chart([Bar("a", "1", [(1, "grey", "")])], dark),
        point_chart([point], ("x", "y"), dark),
    ]


def _xy_chart(frame: Frame, marks: dict[str, Any], labels: tuple[str, str], dark: bool) -> Drawing:
    low, high = min(marks["data"]["x"]), max(marks["data"]["x"])
    margin = 0.03 * (high - low) or 0.5
    content = {
        "plot": {"height": _XY_PIXELS},
        "x": {"start": low - margin, "end": high + margin},
        "y": {"start": 0, "end": 1.08 * max(marks["data"]["y"]) or 1},
        "x axis": {"axis_label": labels[0]},
        "y axis": {"axis_label": labels[1]},
        "marks": marks,
    }
    return Drawing(frame, dark, content)


def _span(values: Sequence[float], log: bool) -> dict[str, float]:
    low, high = min(values), max(values)
    if log:
        margin = max((high / low) ** 0.04, 1.1)
        return {"start": low / margin, "end": high * margin}
    margin = 0.04 * (high - low) or 0.5
    return {"start": low - margin, "end": high + margin}


def _source(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> dict[str, Any]:
    return {"data": {name: [row[n] for row in rows] for n, name in enumerate(columns)}}
