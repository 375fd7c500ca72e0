"""The three kinds of chart: bars, nested boxes, and values over time."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from bokeh.core.properties import value
from bokeh.models import (
    BasicTicker,
    BasicTickFormatter,
    BoxZoomTool,
    ColumnDataSource,
    CustomJS,
    HoverTool,
    PanTool,
    Range1d,
    ResetTool,
    ZoomInTool,
    ZoomOutTool,
)
from bokeh.plotting import figure

from dlprof_jupyter.views.theme import FONT, FONT_PIXELS, ink

_BAR_PIXELS, _BOX_PIXELS, _AXIS_PIXELS = 35, 22, 72
_LONGEST_NAME = 200
_FONT: dict[str, Any] = {"text_font": value(FONT), "text_font_size": f"{FONT_PIXELS}px"}


class Bar(NamedTuple):
    name: str
    value: str
    segments: Sequence[tuple[float, str, str]]
    """The length, colour and tooltip of each part. A negative length points left."""


class Box(NamedTuple):
    left: float
    right: float
    row: float
    name: str
    colour: str
    title: str
    detail: str


def bar_chart(bars: Sequence[Bar], dark: bool) -> figure:
    """Names stand above their bars rather than on an axis, so they fit any width."""
    parts: list[tuple[float, float, float, str, str, str]] = []
    for row, bar in enumerate(bars):
        reached = 0.0
        for length, colour, tooltip in bar.segments:
            parts.append((reached, reached + length, row + 0.68, colour, bar.name, tooltip))
            reached += length
    ends = [0.0, *(part[1] for part in parts)]
    low, high = min(ends), max(ends) if any(ends) else 1.0
    plot = _blank(max(1, len(bars)) * _BAR_PIXELS, Range1d(start=low, end=high), dark, axes=False)
    plot.y_range = Range1d(start=max(1, len(bars)), end=0)
    # Text has a range of its own, because the bars' range stretches to leave room for the values.
    plot.extra_x_ranges = {"text": Range1d(start=0, end=1)}
    names = _source(
        ("left", "right", "y", "name", "value", "value_y"),
        [(0, 1, n + 0.27, b.name[:_LONGEST_NAME], b.value, n + 0.7) for n, b in enumerate(bars)],
    )
    filled = _source(("left", "right", "y", "colour", "title", "detail"), parts)
    drawn = plot.hbar(
        y="y", left="left", right="right", height=0.3, color="colour", line_width=0.5, source=filled
    )
    plot.text(
        "right",
        "value_y",
        "value",
        source=names,
        x_range_name="text",
        text_align="right",
        text_baseline="middle",
        text_color=ink(dark).muted,
        **_FONT,
    )
    _add_fitted_names(plot, names, dark, bars=[low, high])
    add_tooltip(plot, drawn)
    return plot


def box_chart(
    boxes: Sequence[Box], span: tuple[float, float], axis_label: str, dark: bool
) -> figure:
    """An icicle or a timeline. A click zooms to a box, and a drag to a stretch."""
    rows = max((box.row for box in boxes), default=0) + 1
    span = (span[0], max(span[1], span[0] + 1e-6))
    plot = _blank(
        int(rows * _BOX_PIXELS) + _AXIS_PIXELS,
        Range1d(start=span[0], end=span[1], bounds=span),
        dark,
    )
    plot.y_range = Range1d(start=rows - 0.5, end=-0.5)
    plot.yaxis.visible = plot.ygrid.visible = False
    plot.xaxis.axis_label = axis_label
    source = _source(
        ("left", "right", "y", "name", "colour", "title", "detail"),
        [box._replace(name=box.name[:_LONGEST_NAME]) for box in boxes],
    )
    drawn = plot.hbar(
        y="y",
        left="left",
        right="right",
        height=0.88,
        fill_color="colour",
        fill_alpha=0.45,
        line_color="colour",
        source=source,
    )
    _add_fitted_names(plot, source, dark)
    add_tooltip(plot, drawn)
    zoom = BoxZoomTool(dimensions="width")
    plot.add_tools(
        zoom,
        PanTool(dimensions="width"),
        ZoomInTool(dimensions="width", factor=0.5),
        ZoomOutTool(dimensions="width", factor=0.5, maintain_focus=False),
        ResetTool(),
    )
    plot.toolbar_location, plot.toolbar.active_drag = "above", zoom
    plot.js_on_event("tap", _script("zoom_to_box", plot=plot, boxes=source, full=list(span)))
    return plot


def xy_chart(x: tuple[float, float], top: float, labels: tuple[str, str], dark: bool) -> figure:
    """Axes from zero, to add lines or points to."""
    margin = 0.03 * (x[1] - x[0]) or 0.5
    plot = _blank(170, Range1d(start=x[0] - margin, end=x[1] + margin), dark)
    plot.y_range = Range1d(start=0, end=1.08 * top or 1)
    plot.xaxis.axis_label, plot.yaxis.axis_label = labels
    return plot


def add_tooltip(plot: figure, renderer: Any) -> None:
    # Bokeh escapes a field's value unless it is marked {safe}.
    template = '<div style="max-width:210px;overflow-wrap:anywhere"><b>@title</b><br>@detail</div>'
    plot.add_tools(
        HoverTool(
            renderers=[renderer],
            tooltips=template,
            visible=False,
            attachment="vertical",
            point_policy="follow_mouse",
        )
    )


def _blank(height: int, x_range: Range1d, dark: bool, axes: bool = True) -> figure:
    settings: dict[str, Any] = {
        "height": height,
        "sizing_mode": "stretch_width",
        "x_range": x_range,
        "tools": "",
        "toolbar_location": None,
        "background_fill_color": None,
        "border_fill_color": None,
        "outline_line_color": None,
        "min_border": 4 if axes else 0,
        **({} if axes else {"x_axis_type": None, "y_axis_type": None}),
    }
    plot = figure(**settings)
    plot.toolbar.logo = None
    colours = ink(dark)
    for axis in plot.axis:
        for part in ("major_label", "axis_label"):
            styles = {"text_font": FONT, "text_font_size": "11px", "text_color": colours.muted}
            axis.update(**{f"{part}_{name}": style for name, style in styles.items()})
        axis.update(
            axis_label_text_font_style="normal",
            axis_line_color=colours.rule,
            major_tick_line_color=colours.rule,
            minor_tick_line_color=None,
            ticker=BasicTicker(desired_num_ticks=3),
            formatter=BasicTickFormatter(use_scientific=False),
        )
    plot.grid.grid_line_color = colours.rule
    return plot


def _source(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> ColumnDataSource:
    data: Mapping[str, Any] = {name: [row[n] for row in rows] for n, name in enumerate(columns)}
    return ColumnDataSource(dict(data))


def _add_fitted_names(
    plot: figure, boxes: ColumnDataSource, dark: bool, bars: list[float] | None = None
) -> None:
    """`bars` is the span of a bar chart's bars."""
    labels = _source(("x", "y", "text"), [])
    plot.text(
        "x",
        "y",
        "text",
        source=labels,
        x_range_name="text" if bars else "default",
        x_offset=0 if bars else 4,
        text_baseline="middle",
        text_color=ink(dark).text,
        **_FONT,
    )
    span = plot.extra_x_ranges["text"] if bars else plot.x_range
    font = f"{FONT_PIXELS}px {FONT}"
    fit = _script(
        "fit_labels", plot=plot, range=span, boxes=boxes, labels=labels, font=font, bars=bars
    )
    plot.js_on_change("inner_width", fit)
    span.js_on_change("start", fit)
    span.js_on_change("end", fit)


def _script(name: str, **arguments: Any) -> CustomJS:
    return CustomJS(args=arguments, code=_script_text(name), module=False)


@cache
def _script_text(name: str) -> str:
    return (files(__package__) / "scripts" / f"{name}.js").read_text(encoding="utf-8")
