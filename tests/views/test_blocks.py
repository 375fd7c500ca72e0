import json
import math

import pytest
from bokeh.core.validation import check_integrity

from dlprof_jupyter.views.blocks import Code, Column, Heading, Link, Row, Table, Text
from dlprof_jupyter.views.charts import HeatCell, Line, heat_map, line_chart
from dlprof_jupyter.views.static_blocks import blocks_as_html, blocks_as_text

COLUMNS = [Column("Name", numeric=False), Column("Time")]


def row(name, *children):
    return Row([(name, name), (1.0, "1 ms")], list(children))


def test_blocks_as_text():
    table = Table("Trials", "", COLUMNS, [row("a", row("child"))])
    blocks = [Text("Slow.", "warning"), Link("Go", "tuning"), Code("x = 1\ny = 2"), table]
    assert blocks_as_text(blocks).split("\n") == [
        *("Warning: Slow.", "", "    x = 1", "    y = 2", ""),
        *("Trials", "Name     Time", "a        1 ms", "  child  1 ms"),
    ]


def test_static_blocks_keep_names_as_text_and_stay_small():
    name = "<img src=x>\x1b[2J"
    table = Table(name, name, COLUMNS, [row(name * 999)] * 500)
    blocks = [Text(name), Heading(name), Code(name), table]
    html, text = blocks_as_html(blocks), blocks_as_text(blocks)
    assert "<img" not in html and "\x1b" not in text
    assert "460 more rows" in html and "460 more rows" in text
    assert len(html) < 30_000


@pytest.mark.parametrize("log", [False, True])
def test_a_line_leaves_out_what_its_axes_cannot_show(log):
    line = Line([1, 2, 4, 8], [0, 3, math.nan, 5], "red", [0, 2, 2, 4], [1, 4, 4, 6], dashed=True)
    drawing = line_chart([line], [], ("x", "y"), False, (log, log))
    assert drawing.content["dashed"]["data"]["xs"] == [[2, 8] if log else [1, 2, 8]]
    assert drawing.content["y"]["end"] > 6
    assert json.dumps(drawing.as_item(), allow_nan=False)
    assert not check_integrity(drawing.as_figure().references()).error


def test_a_heat_map_keeps_its_order_and_leaves_the_unknown_blank():
    values = {("2", "b"): 9, ("1", "b"): 3, ("1", "a"): math.nan}
    drawing = heat_map([HeatCell(*at, v, "", "") for at, v in values.items()], ("x", "y"), True)
    plot = drawing.as_figure()
    assert (plot.x_range.factors, plot.y_range.factors) == (["2", "1"], ["a", "b"])
    most, least, unknown = drawing.content["marks"]["data"]["strength"]
    assert most > least > unknown == 0
    assert json.dumps(drawing.as_item(), allow_nan=False)
