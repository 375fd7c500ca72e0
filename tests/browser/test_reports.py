import pytest
from playwright.sync_api import expect

from support.lab import PROFILE, SETUP

pytestmark = pytest.mark.slow

# Each report is its own list of blocks, so that no search has to run.
PLANT = """import threading
from dlprof_jupyter.base.report_store import Reports
from dlprof_jupyter.views.blocks import *
from dlprof_jupyter.views.charts import *
from dlprof_jupyter.views.report_tabs import TABS
def publish(kind, blocks):
    TABS[kind] = lambda options: blocks
    Reports(kind).publish(blocks)
line = Line([1, 2, 4], [9, 5, 4], 'red', [8, 4, 3], [10, 6, 5], dashed=True)
publish('tuning', [
    Heading('First'), Code('x = 1'), Link('To the schedule', 'schedule'),
    Chart('Line', '', line_chart([line], [], ('x', 'y'), False, (True, False))),
    Chart('Heat', '', heat_map([HeatCell('1', '2', 3, '3 ms', '')], ('x', 'y'), False)),
])"""
FROM_A_THREAD = "threading.Timer(0.2, publish, ('schedule', [Text(f'Plan {n}')])).start()"
ECHO_THE_CELL = """from dlprof_jupyter.notebook import tune_magic
tune_magic.tune_cell = lambda shell, source, line: source.strip()
tune_magic.apply_winner = lambda source, _: f'Tuned {source!r}'
"""


def selected_tab(lab):
    return lab.panel.get_by_role("tab", selected=True)


def test_reports_get_tabs_with_or_without_a_profile(lab):
    optimized = """from dlprof_jupyter.views.catalogue import VIEWS, View
VIEWS['findings'] = View('Findings', lambda *_: [Text('Tried already')])
publish('optimization', [Link('Back', 'findings')])"""
    schedules = [f"n = {n}; {FROM_A_THREAD}" for n in (1, 2)]
    lab.open([PLANT, *schedules, SETUP, PROFILE, optimized])
    lab.run(0)
    lab.wait_until_drawn()
    expect(selected_tab(lab)).to_have_text("Tuning")
    link = lab.panel.get_by_role("button", name="To the schedule")
    expect(link).to_have_count(0)
    lab.run(1)
    expect(link).to_be_visible()
    expect(selected_tab(lab)).to_have_text("Tuning")
    link.click()
    expect(lab.panel).to_contain_text("Plan 1")
    lab.run(2)
    expect(lab.panel).to_contain_text("Plan 2")

    lab.run(3)
    lab.run(4)
    expect(selected_tab(lab)).to_have_text("Overview")
    lab.tab("Findings")
    lab.run(5)
    lab.panel.get_by_role("button", name="Back", exact=True).click()
    expect(lab.panel).to_contain_text("Tried already")


def test_auto_tune_takes_the_selected_cell_or_else_the_shown_one(lab):
    lab.open([f"{SETUP}\n{ECHO_THE_CELL}", "1 + 1", PROFILE, ""])
    lab.run(0)
    lab.run(2)
    lab.select(1)
    lab.command("dlprof-jupyter:auto-tune")
    expect(lab.panel).to_contain_text("Tuned '1 + 1'")
    lab.select(3)
    lab.panel.get_by_role("button", name="Auto-tune cell 3").click()
    expect(lab.panel).to_contain_text("Tuned 'trainer.train(4)'")


def test_a_projection_starts_only_when_asked_and_previews_the_slider(lab):
    # Planted, as the real sentences depend on how many cores there are.
    setup = f"""{SETUP}
import dlprof_jupyter.views.projection as view
view.previews = lambda profile, most: [f'Sentence {{n + 1}}' for n in range(most)]"""
    lab.open([setup, "%%dlprof -q -o p\ntorch.ones(300, 300).exp()", "p.project();"])
    lab.run(0)
    lab.run(1)
    lab.tab("Projection")
    project = lab.panel.get_by_role("button", name="Project", exact=True)
    expect(project).to_be_enabled()
    assert lab.requests_sent("act") == 0
    lab.run(2)
    expect(lab.panel).to_contain_text("Efficiency")

    lab.run(1)
    project.click()
    expect(lab.panel).to_contain_text("Efficiency", timeout=90_000)
    lab.slider("Intra").fill("3")
    expect(lab.panel.locator(".dlprof-preview")).to_have_text("Sentence 3")


def test_a_tab_that_is_left_while_it_draws_is_drawn_on_return(lab):
    lab.open([SETUP, PROFILE])
    lab.run(0)
    lab.run(1)
    lab.tab("Operators")
    lab.panel.evaluate(
        """panel => new Promise(resolve => {
            const click = title => [...panel.querySelectorAll('[role=tab]')]
                .find(tab => tab.textContent === title).click();
            const watcher = new MutationObserver(() => {
                if (panel.querySelector('.dlprof-page:not([data-drawn]) [role=img]')) {
                    watcher.disconnect();
                    click('Operators');
                    setTimeout(resolve, 500);
                }
            });
            watcher.observe(panel, {childList: true, subtree: true});
            click('Timeline');
        })"""
    )
    lab.tab("Timeline")
    expect(lab.panel.locator("canvas").first).to_be_visible()
    expect(lab.panel).not_to_contain_text("could not be drawn")
