import json
import math
import re

import pytest
from bokeh.core.serialization import Deserializer
from bokeh.core.validation import check_integrity
from bokeh.plotting import figure

import dlprof_jupyter as dl
from dlprof_jupyter.base import units
from dlprof_jupyter.views import catalogue
from dlprof_jupyter.views.blocks import Chart, Table, ViewOptions

from support.files import LOG, trace
from support.gpu_steps import all_reduce, product, write


@pytest.mark.parametrize(
    ("ms", "text"),
    [
        (0.0123, "12.3 µs"),
        (0.9996, "1.00 ms"),
        (999.6, "1.00 s"),
        (3_600_000, "3,600 s"),
        (-2.5, "−2.50 ms"),
        (math.nan, "–"),
        (None, "–"),
    ],
)
def test_durations(ms, text):
    assert units.duration(ms) == text


def test_a_small_share_is_never_shown_as_none_or_all():
    assert [units.percent(share) for share in (0, 0.001, 0.999, 1)] == ["0%", "<1%", ">99%", "100%"]


def test_the_verdict_comes_first(tmp_path):
    (tmp_path / "log").write_text(LOG)
    sentence = "oneDNN convolution forward takes 73% of the 8.25 ms in 9 calls."
    profile = dl.load(tmp_path / "log")
    assert repr(profile).splitlines()[0] == sentence
    assert sentence in profile._repr_html_()


def test_names_stay_text_and_the_summary_stays_small(tmp_path):
    name = "<img src=x onerror=alert(1)>\x1b[2J" + "x" * 500_000
    (tmp_path / "trace").write_text(trace(name=name))
    profile = dl.load(tmp_path / "trace")
    html = profile._repr_html_()
    assert "&lt;img" in html
    assert "<img" not in html and "<script" not in html
    assert len(html) < 20_000
    assert "\x1b" not in repr(profile)


@pytest.mark.parametrize(
    "kind", ["phases", "steps", "ops", "primitives", "modules", "timeline", "memory"]
)
def test_plots_are_sound_bokeh_figures(profile, kind):
    plot = profile.plot(kind)
    assert isinstance(plot, figure)
    assert plot.renderers
    assert not check_integrity(plot.references()).error


def test_the_phase_chart_draws_the_phase_table(profile):
    bars = profile.plot("phases").renderers[0].data_source.data
    assert bars["right"] == profile.phases["total_ms"].tolist()


def test_a_plot_that_cannot_be_drawn_lists_those_that_can(profile):
    for kind in ("kernels", "pie"):
        with pytest.raises(dl.DlprofError, match="phases, steps, ops"):
            profile.plot(kind)


def test_every_view_is_plain_json(profile):
    for view, _ in catalogue.views_of(profile):
        blocks = catalogue.encoded(catalogue.build(profile, view, ViewOptions(dark=True)))
        assert json.loads(json.dumps(blocks, allow_nan=False))


def test_operators_drill_down_to_library_calls(profile):
    blocks = catalogue.build(profile, "operators", ViewOptions())
    rows = next(block for block in blocks if isinstance(block, Table)).rows
    assert sum(row.cells[1][0] for row in rows) == pytest.approx(profile.ops["self_ms"].sum())
    product = next(row for row in rows if row.cells[0][1] == "aten::addmm")
    (shapes,) = product.children
    (call,) = shapes.children
    assert shapes.cells[0][1] == "[10], [8, 4096], [4096, 10] forward"
    assert (call.cells[0][1], call.cells[-1][1]) == ("MKL gemm forward m10n8k4096", "SGEMM")
    assert call.cells[5][0] == pytest.approx(4 * 2 * 10 * 8 * 4096 / call.cells[1][0] / 1e6)


@pytest.mark.parametrize("view", ["overview", "modules", "memory"])
def test_the_quick_json_describes_the_same_figure(profile, view):
    def properties(plot):
        named = (model for model in plot.references() if model.name in drawing.content)
        return {m.name: {key: getattr(m, key) for key in drawing.content[m.name]} for m in named}

    for block in catalogue.build(profile, view, ViewOptions()):
        if isinstance(block, Chart):
            drawing = block.plot
            item = json.loads(json.dumps(catalogue.encoded([block])[0]["plot"]))
            (decoded,) = Deserializer().deserialize(item["doc"]["roots"])
            assert properties(decoded).keys() == drawing.content.keys()
            assert json.dumps(properties(decoded), sort_keys=True, default=float) == json.dumps(
                properties(drawing.as_figure()), sort_keys=True, default=float
            )


def test_the_summary_of_several_ranks_compares_them(tmp_path):
    steps = [product(1000), all_reduce(2500)], [product(3000), all_reduce(500)]
    paths = [write(tmp_path / f"{rank}.json", step, rank=rank) for rank, step in enumerate(steps)]
    job = dl.load(paths)
    assert re.search(r"^Rank 0 .* 1\.00 ms +2\.50 ms", repr(job), re.MULTILINE)
    assert "Rank 1 is the straggler" in job._repr_html_()
    assert "each rank" not in repr(dl.load(paths[0]))
