import re

import pytest
from playwright.sync_api import expect

import dlprof_jupyter as dl

from support.files import LOG, trace
from support.lab import PROFILE, SETUP

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror='window.hacked=1'>$$x$$"
# The pixels of a chart, whose canvases lie in shadow roots.
PAINTED = """chart => [...chart.querySelectorAll('div')].flatMap(function canvases(node) {
    const inner = [...(node.shadowRoot?.querySelectorAll('*') ?? [])].flatMap(canvases);
    return node.tagName === 'CANVAS' ? [node.toDataURL()] : inner;
}).join()"""


def point_at_a_box(page, chart):
    """Boxes lie where real timings put them, so any one pixel may be in a gap."""
    for x in range(60, 200, 7):
        position = {"x": x, "y": 68}
        chart.hover(position=position)
        page.wait_for_timeout(100)
        if page.locator(".bk-tooltip-content:visible").count():
            return position
    raise AssertionError("no box shows a tooltip")


@pytest.mark.own_page
def test_every_view_draws_and_fits_a_narrow_panel(lab):
    lab.open([SETUP, PROFILE])
    expect(lab.panel).to_contain_text("No profile yet")
    lab.run(0)
    assert lab.run(1) == ""
    lab.wait_until_drawn()
    expect(lab.panel.locator(".dlprof-verdict")).to_contain_text("the costliest operator is")
    charts = lab.panel.get_by_role("img", name="Chart:")
    assert [chart.get_attribute("aria-label")[7:] for chart in charts.all()] == [
        *("Phases", "Step time", "Top operators", "Top primitives")
    ]
    assert lab.panel.bounding_box()["width"] == pytest.approx(380, abs=5)
    body = lab.panel.get_by_role("tabpanel")
    for title in ("Operators", "Primitives", "Modules", "Timeline", "Memory", "Overview"):
        lab.tab(title)
        assert len(charts.first.evaluate(PAINTED)) > 5000
        assert body.evaluate("body => body.scrollWidth <= body.clientWidth")
    assert lab.page.evaluate("window.Bokeh") is None

    lab.panel.get_by_role("tab", name="Overview").press("ArrowRight")
    expect(lab.panel.get_by_role("tab", name="Code")).to_be_focused()
    lab.tab("Operators")
    lab.panel.get_by_label("Filter Operators").fill("addmm")
    lab.panel.get_by_role("button", name="aten::addmm", exact=True).click()
    lab.panel.get_by_role("button", name="[8, 4096]").click()
    expect(lab.panel.get_by_role("row").filter(has_text="MKL gemm")).to_contain_text("SGEMM")

    for title in ("Modules", "Timeline"):
        lab.tab(title)
        lab.page.wait_for_timeout(300)
        position = point_at_a_box(lab.page, charts.first)
        whole = charts.first.evaluate(PAINTED)
        charts.first.click(position=position)
        repainted = f"([chart, before]) => ({PAINTED})(chart) !== before"
        lab.page.wait_for_function(repainted, arg=[charts.first.element_handle(), whole])
    lab.panel.get_by_role("combobox", name="Step").select_option(index=0)
    expect(lab.panel.get_by_role("heading", name="Step 0")).to_be_visible()

    light = charts.first.evaluate(PAINTED)
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(lab.panel).to_have_css("background-color", "rgb(33, 33, 33)")
    lab.wait_until_drawn()
    assert charts.first.evaluate(PAINTED) != light


@pytest.mark.own_page
def test_history_compares_renames_links_and_exports(lab, tmp_path):
    lab.server.set_settings("dlprof-jupyter:plugin", {"historySize": 2})
    lab.open([SETUP, PROFILE, "%%dlprof -q --name wide\nTrainer(classes=300).train(4)"])
    for index in (0, 1, 1, 2):
        lab.run(index)
    lab.tab("History")
    expect(lab.panel.get_by_role("listitem")).to_have_count(2)
    name = lab.panel.get_by_label("Name of In [3]")
    name.fill(HOSTILE)
    name.press("Enter")
    lab.panel.get_by_role("button", name=f"Go to cell: {HOSTILE}").click()
    expect(lab.cell(1)).to_have_class(re.compile("jp-mod-active"))

    with lab.page.expect_download() as download:
        lab.panel.get_by_role("listitem").first.get_by_label("Export").click()
        lab.panel.get_by_role("button", name="Saved profile").click()
    download.value.save_as(tmp_path / "file")
    assert download.value.suggested_filename == "wide.dlprof"
    assert len(dl.load(tmp_path / "file").steps) == 4

    for tick in lab.panel.get_by_role("checkbox").all():
        tick.check()
    lab.panel.get_by_role("button", name="Compare", exact=True).click()
    expect(lab.panel.locator(".dlprof-verdict")).to_contain_text(f"than {HOSTILE}")
    lab.wait_until_drawn()
    assert lab.page.evaluate("window.hacked") is None


def test_profile_this_cell_leaves_the_source_alone(lab):
    source = "import torch\ntorch.ones(3).exp().sum().item()"
    lab.open([source, "1 / 0"], panel=False)
    lab.cell(0).click()
    lab.cell(0).get_by_role("button", name="Profile this cell").click()
    expect(lab.cell(0).locator(".dlprof-summary")).to_contain_text("aten::exp")
    expect(lab.cell(0)).to_contain_text("8.15")
    lab.wait_until_drawn()
    assert lab.on_notebook("return panel.model.cells.get(0).sharedModel.getSource();") == source
    assert "aten::" not in lab.run(0)

    lab.cell(1).locator(".cm-content").click()
    lab.page.keyboard.press("Control+Alt+P")
    expect(lab.cell(1)).to_contain_text("stopped early with ZeroDivisionError")
    expect(lab.cell(1)).to_contain_text("----> 1 1 / 0")


@pytest.mark.own_page
def test_nothing_is_fetched_for_a_closed_panel(lab):
    lab.open([SETUP, PROFILE, "import sys; print('bokeh' in sys.modules)"], panel=False)
    lab.run(0)
    lab.run(1)
    assert lab.run(2) == "False"
    assert lab.requests_sent("watch") == 0
    lab.command("dlprof-jupyter:show-panel")
    lab.tab("Memory")
    lab.command("application:toggle-right-area")
    lab.run(2)
    views = lab.requests_sent("view")
    lab.run(1)
    lab.run(2)
    assert lab.requests_sent("view") == views > 0


def test_open_with_reads_files_in_a_kernel_of_its_own(lab):
    folder = lab.server.root / "some runs"
    folder.mkdir()
    (folder / "a log.txt").write_text(LOG)
    (folder / "trace.json").write_text(trace(name=HOSTILE))
    (folder / "notes.txt").write_text("nothing here")
    dl.load(folder / "trace.json").save(folder / "saved.dlprof")
    lab.start()
    viewer = lab.page.locator(".jp-Document .dlprof").last

    lab.command("filebrowser:go-to-path", path="some runs")
    lab.page.locator(".jp-DirListing-item", has_text="a log.txt").click(button="right")
    lab.page.get_by_text("Open With").click()
    lab.page.get_by_role("menuitem", name="PyTorch Profiler").click()
    expect(viewer).to_contain_text("oneDNN convolution forward takes 73%")

    lab.command("docmanager:open", path="some runs/saved.dlprof")
    lab.tab("Kernels", viewer)
    lab.tab("Operators", viewer)
    expect(viewer).to_contain_text(HOSTILE)
    lab.command("docmanager:open", path="some runs/notes.txt", factory="PyTorch Profiler")
    expect(viewer).to_contain_text("has no oneDNN or MKL verbose lines")

    lab.command("application:close-all")
    lab.page.wait_for_function("![...jupyterapp.serviceManager.sessions.running()].length")
    assert (folder / "a log.txt").read_text() == LOG
    assert lab.page.evaluate("window.hacked") is None


def test_the_html_report_works_offline_and_keeps_names_as_text(browser, tmp_path):
    (tmp_path / "trace").write_text(trace(name=HOSTILE))
    profile = dl.load(tmp_path / "trace")
    profile.name = HOSTILE
    profile.export(tmp_path / "report.html")
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.get_by_role("heading", level=1)).to_have_text(HOSTILE)
    for title in ("Kernels", "Modules", "Timeline", "Operators"):
        page.get_by_role("tab", name=title).click()
        expect(page.locator(".dlprof-page[data-drawn] canvas").first).to_be_visible()
    page.get_by_role("button", name="Self time").click()
    page.get_by_role("button", name="Self time").click()
    expect(page.locator("tbody tr").last).to_contain_text("620 µs")
    bars = page.get_by_role("img").bounding_box()
    for row in range(5):
        page.mouse.move(bars["x"] + 20, bars["y"] + 35 * row + 24)
        page.wait_for_timeout(100)
        if page.locator(".bk-tooltip-content", has_text=HOSTILE).count():
            break
    expect(page.locator(".bk-tooltip-content")).to_contain_text(HOSTILE)
    assert page.evaluate("window.hacked") is None
    assert problems == []
    page.close()
