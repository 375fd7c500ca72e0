"""The kinds of chart: bars, nested boxes, points and an area. Each lays its data out in a frame."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dlprof_jupyter.views import frames
from dlprof_jupyter.views.drawing import Drawing, Frame

_BAR_PIXELS, _BOX_PIXELS, _AXIS_PIXELS, _XY_PIXELS = 35, 22, 72, 170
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


def bar_chart(bars: Sequence[Bar], dark: bool) -> Drawing:
    parts, names = [], []
    for row, bar in enumerate(bars):
        name, reached = bar.name[:_LONGEST_NAME], 0.0
        names.append((0, 1, row + 0.27, name, bar.value, row + 0.7))
        for length, colour, tooltip in bar.segments:
            parts.append(Box(reached, reached + length, row + 0.68, "", colour, name, tooltip))
            reached += length
    ends, rows = [0.0, *(part.right for part in parts)], max(1, len(bars))
    content: dict[str, dict[str, Any]] = {
        "plot": {"height": rows * _BAR_PIXELS},
        "x": {"start": min(ends), "end": max(ends) if any(ends) else 1},
        "y": {"start": rows, "end": 0},
        "marks": _source(Box._fields, parts),
        "names": _source(("left", "right", "y", "name", "value", "value_y"), names),
    }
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
    return Drawing(frames.boxes_frame, dark, content)


def point_chart(points: Sequence[Point], labels: tuple[str, str], dark: bool) -> Drawing:
    return _xy_chart(frames.points_frame, _source(Point._fields, points), labels, dark)


def area_chart(
    levels: Sequence[tuple[float, float]], labels: tuple[str, str], dark: bool
) -> Drawing:
    return _xy_chart(frames.area_frame, _source(("x", "y"), levels), labels, dark)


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


def _source(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> dict[str, Any]:
    return {"data": {name: [row[n] for row in rows] for n, name in enumerate(columns)}}
