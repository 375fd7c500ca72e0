"""The panel names what it shows, and keeps it apart from other notebooks'."""

import pytest
from playwright.sync_api import expect

from support.lab import PROFILE, SETUP

pytestmark = pytest.mark.slow

WAIT = "import os, time\nwhile not os.path.exists('let-go'): time.sleep(0.05)"


def operator_cell(name):
    return f"%%dlprof -q --name {name}\ntorch.ones(300, 300).{name}()"


def test_a_late_reply_and_the_ticks_stay_with_their_notebook(lab):
    first = lab.open([SETUP, operator_cell("sin"), WAIT], panel=True, name="a.ipynb")
    for index in (0, 1, 1):
        lab.run(index)
    lab.tab("History")
    lab.panel.get_by_role("checkbox").first.check()
    lab.open([SETUP, operator_cell("cos")], name="b.ipynb")
    for index in (0, 1, 1):
        lab.run(index)
    lab.tab("History")
    expect(lab.panel.get_by_role("checkbox", checked=True)).to_have_count(0)
    lab.tab("Operators")

    lab.command("docmanager:open", path=first)
    expect(lab.panel.get_by_role("checkbox", checked=True)).to_have_count(1)
    lab.run(2, wait=False)
    # Only the shown profile's views were fetched in advance.
    lab.panel.get_by_label("Profile", exact=True).select_option("1")
    lab.panel.get_by_role("button", name="Where time went").click()
    lab.panel.get_by_role("tab", name="Operators").click()
    lab.command("docmanager:open", path="b.ipynb")
    (lab.server.root / "let-go").touch()
    lab.page.wait_for_timeout(1500)
    expect(lab.panel.get_by_role("heading", name="b.ipynb")).to_be_visible()
    expect(lab.panel.get_by_role("tabpanel")).to_contain_text("aten::cos")
    expect(lab.panel.get_by_role("tabpanel")).not_to_contain_text("aten::sin")


@pytest.mark.own_page
def test_expanding_and_reloading_keep_the_profile_and_the_tab(lab):
    lab.open([SETUP, operator_cell("sin"), operator_cell("cos")])
    for index in range(3):
        lab.run(index)
    lab.panel.get_by_label("Profile", exact=True).select_option(label="sin")
    lab.tab("Operators")
    lab.panel.get_by_label("Open in the main area").click()
    wide = lab.page.locator("#dlprof-main")
    expect(wide.get_by_role("table")).to_contain_text("aten::sin")
    lab.page.wait_for_timeout(1500)
    lab.page.reload()
    lab.wait_for_lab()
    for explorer in (lab.panel, wide):
        expect(explorer.get_by_role("table")).to_contain_text("aten::sin")


def test_a_comparison_is_headed_by_its_own_two_profiles(lab):
    lab.open([SETUP, *map(operator_cell, ("sin", "cos", "exp"))])
    for index in range(4):
        lab.run(index)
    lab.tab("History")
    for name in ("sin", "cos"):
        lab.panel.get_by_label(f"Compare {name}").check()
    lab.panel.get_by_role("button", name="Compare", exact=True).click()
    expect(lab.panel.locator(".dlprof-header")).to_contain_text("cos against sin")
    expect(lab.panel.locator(".dlprof-header")).not_to_contain_text("exp")


def test_a_rerun_happens_once_also_for_a_cell_that_records_itself(lab):
    own = "def go():\n    with dl.record(): trainer.train(2)\nruns += 1; go()"
    lab.open([f"{SETUP}\nimport dlprof_jupyter as dl; runs = 0", own, "print(runs)"])
    lab.run(0)
    lab.run(1)
    lab.panel.get_by_role("button", name="Re-run this cell").dblclick()
    expect(lab.panel.get_by_text("Before:")).to_be_visible()
    assert lab.run(2) == "2"
    expect(lab.cell(1)).not_to_contain_text("nested")
    lab.tab("History")
    expect(lab.panel.get_by_role("listitem")).to_have_count(2)


def test_auto_tune_names_its_cell_and_shows_its_error(lab):
    lab.open([SETUP, PROFILE, "print('kept'); 1 / missing", ""])
    lab.run(0)
    lab.run(1)
    lab.select(3)
    expect(lab.panel.locator(".dlprof-tune")).to_contain_text("cell 2trainer.train(4)")
    lab.run(2)
    lab.panel.get_by_role("button", name="Auto-tune cell 3").click()
    expect(lab.panel.get_by_role("alert")).to_contain_text("missing")
    expect(lab.cell(2).locator(".jp-OutputArea")).to_contain_text("kept")


def test_the_slider_keeps_its_range_and_reset_undoes_the_users_own_setting(lab):
    lab.open([SETUP, "%dltune intra=14", "torch.set_num_threads(1)"])
    lab.run(0)
    lab.run(2)
    expect(lab.slider("Intra")).to_have_value("1")
    lab.panel.get_by_role("button", name="Reset threads").click()
    expect(lab.slider("Intra")).to_have_value("2")
    lab.run(1)
    lab.slider("Intra").fill("3")
    expect(lab.panel).to_contain_text("In force: intra=3")
    expect(lab.slider("Intra")).to_have_attribute("max", "14")


def test_the_export_menu_waits_for_a_choice_and_keeps_any_script(lab):
    lab.open([SETUP, "%%dlprof -q --name मॉडल/模型\ntrainer.train(2)"])
    lab.run(0)
    lab.run(1)
    with lab.page.expect_download() as download:
        lab.panel.get_by_label("Export").focus()
        for key in ("ArrowDown", "ArrowDown", "ArrowDown", "Enter"):
            lab.page.keyboard.press(key)
    assert download.value.suggested_filename == "मॉडल-模型-csv.zip"


def test_explore_draws_the_views_under_a_cell(lab):
    lab.open([SETUP, "%%dlprof -q -o p\ntrainer.train(3)", "p.explore()"], panel=False)
    for index in range(3):
        lab.run(index)
    frame = lab.cell(2).frame_locator("iframe")
    frame.get_by_role("tab", name="Operators").click()
    expect(frame.locator(".dlprof-page[data-drawn] canvas").first).to_be_visible()
    expect(frame.get_by_role("table")).to_contain_text("aten::addmm")


def test_a_subshell_sets_the_notebooks_threads_and_records_quietly(lab):
    lab.open([SETUP, "print(torch.get_num_threads())"])
    lab.run(0)
    printed = lab.on_notebook("""
        const kernel = panel.sessionContext.session.kernel.clone();
        await kernel.info;
        if (!kernel.supportsSubshells) return null;
        kernel.subshellId = (await kernel.requestCreateSubshell({}).done).content.subshell_id;
        const run = kernel.requestExecute({code: '%dltune intra=1\\n%dlprof -q torch.ones(3) + 1'});
        let text = '';
        run.onIOPub = message => text += message.content.text ?? message.content.evalue ?? '';
        await run.done;
        return text;""")
    if printed is None:
        pytest.skip("this ipykernel has no subshells")
    assert printed.strip().endswith("as soon as no cell of its own runs.")
    expect(lab.slider("Intra")).to_have_value("1")
    assert lab.run(1) == "1"
