import pytest
from playwright.sync_api import expect

from support.lab import PROFILE, READ_THREADS, SETUP

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("subshells", ["disabled", "perCommTarget"])
@pytest.mark.own_page
def test_sliders_and_the_magic_stay_in_step(lab, subshells):
    plugin = "@jupyterlab/apputils-extension:kernels-settings"
    lab.server.set_settings(plugin, {"commsOverSubshells": subshells})
    lab.open([SETUP, READ_THREADS, "%dltune intra=3", "%dltune", "torch.set_num_threads(1)"])
    lab.run(0)
    expect(lab.panel).to_contain_text("intra=2")
    lab.slider("Intra").fill("1")
    assert lab.run(1).startswith("1 ")

    lab.run(2)
    expect(lab.slider("Intra")).to_have_value("3")

    lab.run(3)
    readout = lab.cell(3).locator(".widget-readout").first
    expect(readout).to_have_text("3")
    readout.fill("4")
    readout.press("Enter")
    expect(lab.slider("Intra")).to_have_value("4")
    assert lab.run(1).startswith("4 ")
    kernel = lab.server.api("kernels")[0]["id"]
    count_subshells = """async id => {
        const kernel = jupyterapp.serviceManager.kernels.connectTo({model: {id, name: 'python3'}});
        await kernel.info;
        if (!kernel.supportsSubshells) return null;
        return (await kernel.requestListSubshell({}).done).content.subshell_id.length;
    }"""
    count = lab.page.evaluate(count_subshells, kernel)
    # ipykernel 6 has none.
    assert count is None or bool(count) == (subshells != "disabled")

    lab.run(4)
    expect(lab.slider("Intra")).to_have_value("1")
    expect(readout).to_have_text("1")
    lab.slider("Intra").press("End")
    expect(lab.panel.locator(".dlprof-warning")).to_contain_text("intra-op threads exceed")
    lab.panel.get_by_role("button", name="Reset threads").click()
    expect(lab.slider("Intra")).to_have_value("2")


def test_a_change_during_a_cell_is_pending_and_a_rerun_shows_its_effect(lab):
    wait = f"""import os; print('started', flush=True)
while not os.path.exists('go-on'): time.sleep(0.05)
{READ_THREADS}"""
    lab.open([SETUP, PROFILE, wait])
    lab.run(0)
    lab.run(1)
    lab.wait_until_drawn()
    lab.run(2, wait=False)
    expect(lab.cell(2).locator(".jp-OutputArea")).to_contain_text("started")
    lab.slider("Intra").fill("1")
    expect(lab.panel.get_by_text("Pending")).to_be_visible()
    expect(lab.panel).to_contain_text("intra=2")
    (lab.server.root / "go-on").touch()
    expect(lab.panel).to_contain_text("intra=1")
    expect(lab.panel.get_by_text("Pending")).to_have_count(0)
    expect(lab.cell(2).locator(".jp-OutputArea")).to_contain_text("2 ")

    lab.panel.get_by_role("button", name="Re-run this cell").click()
    expect(lab.panel.get_by_text("Before:")).to_contain_text("2 threads")
    expect(lab.panel.get_by_text("This run:")).to_contain_text("1 thread")
    lab.panel.get_by_role("button", name="Compare runs").click()
    expect(lab.panel).to_contain_text("Changed intra-op threads: 2 → 1")


def test_a_second_inter_op_value_applies_at_once_and_reaches_torch_after_a_restart(lab):
    lab.open(["import torch; kept = 1", f"import torch; {READ_THREADS}; print('kept' in dir())"])
    lab.run(0)
    expect(lab.panel).to_contain_text("intra=2")
    first, second = 3, 4
    lab.slider("Intra").fill("1")
    lab.slider("Inter").fill(str(first))
    expect(lab.panel).to_contain_text(f"inter={first}")
    lab.slider("Inter").fill(str(second))
    restart = lab.panel.get_by_role("button", name=f"Restart with inter={second}")
    restart.click()
    lab.page.get_by_role("button", name="Cancel").click()
    assert lab.run(1) == f"1 {first}\nTrue"
    expect(lab.slider("Inter")).to_have_value(str(second))
    restart.click()
    lab.page.locator(".jp-Dialog").get_by_role("button", name="Restart").click()
    # The scheduler's pools had that size before the restart too.
    expect(lab.panel).to_contain_text(f"torch's own inter-op pool: {second}")
    expect(lab.panel).to_contain_text(f"In force: intra=1 inter={second}")
    assert lab.run(1) == f"1 {second}\nFalse"
