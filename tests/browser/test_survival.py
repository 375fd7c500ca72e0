"""All of these run under a base URL prefix."""

import re

import pytest
from playwright.sync_api import expect

from support.files import LOG
from support.lab import PROFILE, SETUP

pytestmark = [pytest.mark.slow, pytest.mark.own_page]

QUICK = "%load_ext dlprof_jupyter\n%dlprof -q --name {} pass"


def shown(lab, within=None):
    return (within or lab.panel).get_by_label("Profile", exact=True).locator("option:checked")


def wait_until_sent(lab, pattern):
    for _ in range(300):
        if any(re.search(pattern, str(frame)) for frame in lab.sent):
            return
        lab.page.wait_for_timeout(100)
    raise AssertionError(f"{pattern} was never sent to the kernel")


def test_a_reload_restores_the_layout_and_the_profiles(lab):
    lab.open([SETUP, PROFILE])
    lab.run(0)
    lab.run(1)
    lab.command("docmanager:save")
    with lab.page.expect_request(lambda request: "dlprof-main:profiler" in str(request.post_data)):
        lab.panel.get_by_role("button", name="Open in the main area").click()
    lab.page.wait_for_timeout(2000)
    lab.page.reload()
    lab.wait_for_lab()
    for explorer in (lab.panel, lab.page.locator("#dlprof-main")):
        lab.wait_until_drawn(explorer)
        expect(shown(lab, explorer)).to_have_text("In [2]")


def test_a_restart_and_a_death(lab):
    lab.open([QUICK.format("one")])
    lab.run(0)
    lab.wait_until_drawn()
    lab.on_notebook("await panel.sessionContext.restartKernel();")
    expect(lab.panel).to_contain_text("No profile yet")
    lab.run(0)
    lab.wait_until_drawn()

    lab.on_notebook(
        """const code = 'import os; os._exit(1)';
        panel.sessionContext.session.kernel.requestExecute({code}).done.catch(() => 0);"""
    )
    lab.page.locator(".jp-Dialog").get_by_role("button", name="Ok").click()
    expect(lab.panel).to_contain_text("No profile yet")
    lab.run(0)
    expect(shown(lab)).to_have_text("one")

    lab.on_notebook("await panel.sessionContext.shutdown();")
    expect(lab.panel).to_contain_text("No kernel")


def test_switching_between_kernels_that_can_and_cannot(lab):
    lab.open([QUICK.format("back")], kernel="other-language")
    expect(lab.panel).to_contain_text("Not a Python kernel")
    assert not any("dlprof_jupyter" in str(frame) for frame in lab.sent)
    for kernel, message in [
        ("without", "does not have dlprof-jupyter"),
        ("other-version", "another version of dlprof-jupyter"),
        ("python3", "No profile yet"),
    ]:
        lab.on_notebook(f"await panel.sessionContext.changeKernel({{name: '{kernel}'}});")
        expect(lab.panel).to_contain_text(message)
    lab.run(0)
    expect(shown(lab)).to_have_text("back")


def test_a_file_is_read_by_the_notebooks_kind_of_kernel_or_by_a_chosen_one(lab):
    (lab.server.root / "run.log").write_text(LOG)
    lab.open([""], kernel="without", panel=False)
    lab.command("docmanager:open", path="run.log", factory="PyTorch Profiler")
    viewer = lab.page.locator(".jp-Document .dlprof")
    expect(viewer).to_contain_text("does not have dlprof-jupyter")
    viewer.get_by_role("button", name="Choose another kernel").click()
    dialog = lab.page.locator(".jp-Dialog")
    dialog.locator("select").select_option('{"name":"python3"}')
    dialog.get_by_role("button", name="Select").click()
    expect(viewer).to_contain_text("oneDNN convolution forward takes 73%")


def test_the_panel_follows_the_active_notebook(lab):
    first = lab.open([QUICK.format("first")])
    lab.run(0)
    lab.slider("Intra").fill("1")
    lab.open([QUICK.format("second")])
    expect(lab.panel).to_contain_text("No profile yet")
    lab.run(0)
    expect(shown(lab)).to_have_text("second")
    expect(lab.slider("Intra")).to_have_value("2")
    lab.command("docmanager:open", path=first)
    expect(shown(lab)).to_have_text("first")
    expect(lab.slider("Intra")).to_have_value("1")
    for _ in range(2):
        lab.on_notebook("await panel.context.save(); panel.dispose();")
        lab.page.wait_for_timeout(300)
    expect(lab.panel).to_contain_text("No notebook")


def test_a_busy_kernel_whose_cell_then_fails(lab):
    wait = """import os, time; print('started', flush=True)
while not os.path.exists('free'): time.sleep(0.05)
1 / 0"""
    lab.open([QUICK.format("early"), wait], panel=False)
    lab.run(0)
    lab.run(1, wait=False)
    expect(lab.cell(1).locator(".jp-OutputArea")).to_contain_text("started")
    lab.command("dlprof-jupyter:show-panel")
    expect(lab.panel).to_contain_text("The kernel is busy")
    (lab.server.root / "free").touch()
    lab.wait_until_drawn()
    expect(shown(lab)).to_have_text("early")


def test_the_users_own_bokeh_of_another_version(lab):
    own_plot = """from bokeh.embed import components
from bokeh.plotting import figure
from IPython.display import HTML
from dlprof_jupyter.views.catalogue import bokeh_script
import bokeh
plot = figure(height=120)
plot.line([0, 1], [0, 1])
script, div = components(plot)
page = f"<script>{bokeh_script()}</script>{div}{script}"
HTML(page.replace(bokeh.__version__, "3.0.99"))"""
    lab.open([SETUP, own_plot, PROFILE], panel=False)
    lab.run(0)
    lab.run(1)
    expect(lab.cell(1).locator("canvas").first).to_be_visible()
    lab.command("dlprof-jupyter:show-panel")
    lab.run(2)
    lab.wait_until_drawn()
    expect(lab.panel.locator("canvas").first).to_be_visible()
    assert lab.page.evaluate("[Bokeh.version, Bokeh.documents.length]") == ["3.0.99", 1]


def test_typing_a_larger_history_size_deletes_nothing(lab):
    notebook = lab.open([QUICK.format("kept")])
    for _ in range(3):
        lab.run(0)
    lab.tab("History")
    profiles = lab.panel.get_by_role("listitem")
    expect(profiles).to_have_count(3)
    lab.command("settingeditor:open", query="PyTorch Profiler")
    field = lab.page.locator(".jp-SettingsPanel input[id$='historySize']")
    field.select_text()
    for key, size in (("1", 1), ("0", 10)):
        field.press(key)
        wait_until_sent(lab, rf'"history_size":{size}\b')
    lab.command("docmanager:open", path=notebook)
    lab.run(0)
    expect(profiles).to_have_count(4)


def test_settings_that_cannot_be_loaded_leave_the_defaults(lab):
    # Left out of the list of all settings, ours are asked for alone, and that fails.
    def without_ours(route):
        answer = route.fetch().json()
        answer["settings"] = [one for one in answer["settings"] if "dlprof" not in one["id"]]
        route.fulfill(json=answer)

    lab.page.route(re.compile(r"/api/settings/?(\?(?!.*ids_only=true).*)?$"), without_ours)
    lab.page.route(re.compile("/api/settings/dlprof"), lambda route: route.fulfill(body="{"))
    with lab.page.expect_console_message(lambda said: "could not load its settings" in said.text):
        lab.open([QUICK.format("one")])
    lab.run(0)
    expect(shown(lab)).to_have_text("one")
    # Lab reports the failure too, but nothing may be left uncaught.
    lab.errors[:] = [error for error in lab.errors if " at http" not in error.splitlines()[-1]]
