"""The empty figures that every chart is drawn in."""

from functools import cache, partial
from importlib.resources import files
from typing import Any

from bokeh.core.properties import value
from bokeh.models import (
    BasicTicker,
    BasicTickFormatter,
    BoxZoomTool,
    ColumnDataSource,
    CustomJS,
    FactorRange,
    HoverTool,
    LogTicker,
    PanTool,
    Range1d,
    ResetTool,
    ZoomInTool,
    ZoomOutTool,
)
from bokeh.models.glyphs import (
    HBar,
    MultiLine,
    Patches,
    Rect,
    Scatter,
    Segment,
    Step,
    Text,
    VAreaStep,
)
from bokeh.plotting import figure

from dlprof_jupyter.views.drawing import Frame
from dlprof_jupyter.views.theme import ACCENT, FONT, FONT_PIXELS, ink

# Bokeh escapes a field's value unless it is marked {safe}.
_TOOLTIP = '<div style="max-width:210px;overflow-wrap:anywhere"><b>@title</b><br>@detail</div>'


def bars_frame(dark: bool) -> figure:
    """Names stand above their bars rather than on an axis, so they fit any width."""
    plot = _blank(dark, axes=False)
    # Text has a range of its own, because the bars' range stretches to leave room for the values.
    plot.extra_x_ranges = {"text": Range1d(start=0, end=1)}
    bars, names = ColumnDataSource(name="marks"), ColumnDataSource(name="names")
    _add_tooltip(plot, plot.add_glyph(bars, _rectangles(height=0.3, line_width=0.5)))
    values = _text("right", "value_y", "value", text_align="right", text_color=ink(dark).muted)
    plot.add_glyph(names, values, x_range_name="text")
    # In pieces, so that it crosses no name.
    zero = Segment(x0=0, x1=0, y0="top", y1="bottom", line_color=ink(dark).text, line_width=2)
    plot.add_glyph(ColumnDataSource(name="zero"), zero)
    _add_fitted_names(plot, names, dark, bars)
    return plot


def boxes_frame(dark: bool) -> figure:
    """A click zooms to a box, and a drag to a stretch."""
    plot = _blank(dark)
    plot.yaxis.visible = plot.ygrid.visible = False
    boxes = ColumnDataSource(name="marks")
    _add_tooltip(plot, plot.add_glyph(boxes, _rectangles(height=0.88, fill_alpha=0.45)))
    _add_fitted_names(plot, boxes, dark, None)
    zoom = BoxZoomTool(dimensions="width")
    plot.add_tools(
        zoom,
        PanTool(dimensions="width"),
        ZoomInTool(dimensions="width", factor=0.5),
        ZoomOutTool(dimensions="width", factor=0.5, maintain_focus=False),
        ResetTool(),
    )
    plot.toolbar_location, plot.toolbar.active_drag = "above", zoom
    plot.js_on_event("tap", _script("zoom_to_box", range=plot.x_range, boxes=boxes))
    return plot


def points_frame(dark: bool) -> figure:
    plot = _blank(dark)
    plot.xaxis.ticker = BasicTicker(desired_num_ticks=3, min_interval=1)
    _add_points(plot)
    return plot


@cache
def lines_frame(log_x: bool, log_y: bool) -> Frame:
    """Cached, because a frame's serialised form is looked up by its identity."""
    return partial(_lines_frame, log_x, log_y)


def heat_frame(dark: bool) -> figure:
    plot = _blank(dark, x_range=FactorRange(name="x"), y_range=FactorRange(name="y"))
    plot.grid.visible = False
    plot.axis.axis_line_color = plot.axis.major_tick_line_color = None
    cells = ColumnDataSource(name="marks")
    colours: dict[str, Any] = {"fill_color": ACCENT, "line_color": ink(dark).rule}
    tiles = Rect(x="column", y="row", width=0.97, height=0.92, fill_alpha="strength", **colours)
    _add_tooltip(plot, plot.add_glyph(cells, tiles))
    texts = _text("column", "row", "text", text_align="center", text_color=ink(dark).text)
    plot.add_glyph(cells, texts)
    return plot


def area_frame(dark: bool) -> figure:
    plot, levels = _blank(dark), ColumnDataSource(name="marks")
    area = VAreaStep(x="x", y1=0, y2="y", step_mode="after", fill_color=ACCENT, fill_alpha=0.35)
    plot.add_glyph(levels, area)
    plot.add_glyph(levels, Step(x="x", y="y", mode="after", line_color=ACCENT))
    return plot


def _lines_frame(log_x: bool, log_y: bool, dark: bool) -> figure:
    scales = ["log" if log else "linear" for log in (log_x, log_y)]
    plot = _blank(dark, x_axis_type=scales[0], y_axis_type=scales[1])
    plot.xaxis.ticker = BasicTicker(name="x ticks", desired_num_ticks=4)
    for axis, log in ((plot.xaxis, log_x), (plot.yaxis, log_y)):
        if log:
            axis.ticker = LogTicker(desired_num_ticks=4)
            # Left to choose, Bokeh stops once the labels differ, and prints the least as 0.
            axis.formatter = BasicTickFormatter(use_scientific=False, precision=9)
    band = Patches(xs="xs", ys="ys", fill_color="colour", fill_alpha=0.18, line_color=None)
    plot.add_glyph(ColumnDataSource(name="bands"), band)
    for dash in ("solid", "dashed"):
        line = MultiLine(xs="xs", ys="ys", line_color="colour", line_width=2, line_dash=value(dash))
        plot.add_glyph(ColumnDataSource(name=dash), line)
    _add_points(plot)
    return plot


def _add_points(plot: figure) -> None:
    marks = Scatter(
        x="x", y="y", fill_color="colour", line_color=None, marker="marker", size="size"
    )
    _add_tooltip(plot, plot.add_glyph(ColumnDataSource(name="marks"), marks))


def _blank(dark: bool, axes: bool = True, **overrides: Any) -> figure:
    settings: dict[str, Any] = {
        "name": "plot",
        "sizing_mode": "stretch_width",
        "x_range": Range1d(name="x"),
        "y_range": Range1d(name="y"),
        "tools": "",
        "toolbar_location": None,
        "background_fill_color": None,
        "border_fill_color": None,
        "outline_line_color": None,
        "min_border": 4 if axes else 0,
        **({} if axes else {"x_axis_type": None, "y_axis_type": None}),
        **overrides,
    }
    plot, colours = figure(**settings), ink(dark)
    plot.toolbar.logo = None
    for name, axis in zip(("x axis", "y axis"), plot.axis, strict=False):
        for part in ("major_label", "axis_label"):
            styles = {"text_font": FONT, "text_font_size": "11px", "text_color": colours.muted}
            axis.update(**{f"{part}_{key}": style for key, style in styles.items()})
        axis.update(
            name=name,
            axis_label_text_font_style="normal",
            axis_line_color=colours.rule,
            major_tick_line_color=colours.rule,
            minor_tick_line_color=None,
        )
        if not isinstance(plot.x_range, FactorRange):
            axis.ticker = BasicTicker(desired_num_ticks=3)
            axis.formatter = BasicTickFormatter(use_scientific=False)
    plot.grid.grid_line_color = colours.rule
    return plot


def _rectangles(**style: Any) -> HBar:
    return HBar(
        y="y", left="left", right="right", fill_color="colour", line_color="colour", **style
    )


def _text(x: str, y: str, text: str, **style: Any) -> Text:
    font: dict[str, Any] = {"text_font": value(FONT), "text_font_size": f"{FONT_PIXELS}px"}
    return Text(x=x, y=y, text=text, text_baseline="middle", **font, **style)


def _add_tooltip(plot: figure, renderer: Any) -> None:
    plot.add_tools(
        HoverTool(
            renderers=[renderer],
            tooltips=_TOOLTIP,
            visible=False,
            attachment="vertical",
            point_policy="follow_mouse",
        )
    )


def _add_fitted_names(
    plot: figure, boxes: ColumnDataSource, dark: bool, bars: ColumnDataSource | None
) -> None:
    labels = ColumnDataSource({"x": [], "y": [], "text": []})
    names = _text("x", "y", "text", x_offset=0 if bars else 4, text_color=ink(dark).text)
    plot.add_glyph(labels, names, x_range_name="text" if bars else "default")
    span = plot.extra_x_ranges["text"] if bars else plot.x_range
    font = f"{FONT_PIXELS}px {FONT}"
    fit = _script(
        "fit_labels", plot=plot, range=span, boxes=boxes, labels=labels, font=font, bars=bars
    )
    plot.js_on_change("inner_width", fit)
    span.js_on_change("start", fit)
    span.js_on_change("end", fit)


def _script(name: str, **arguments: Any) -> CustomJS:
    code = (files(__package__) / "scripts" / f"{name}.js").read_text(encoding="utf-8")
    return CustomJS(args=arguments, code=code, module=False)
