import pytest
from playwright.sync_api import expect

from support.files import LOG

pytestmark = pytest.mark.slow

FACTORY = "PyTorch Profiler"


def viewer_of(lab):
    return lab.page.locator(".jp-MainAreaWidget:not(.lm-mod-hidden) .dlprof").last


def expect_kernels(lab, *names):
    same = """async names => {
        await jupyterapp.serviceManager.sessions.refreshRunning();
        return [...jupyterapp.serviceManager.sessions.running()].map(one => one.name).join();
    }"""
    for _ in range(100):
        if lab.page.evaluate(same) == ",".join(f"Profiler: {name}" for name in names):
            return
        lab.page.wait_for_timeout(200)
    raise AssertionError(lab.page.evaluate(same))


def test_a_viewer_follows_its_file_through_errors_and_changes(lab):
    (file := lab.server.root / "changing.log").write_text("nothing yet")
    lab.start()
    lab.command("docmanager:open", path=file.name, factory=FACTORY)
    expect(viewer_of(lab)).to_contain_text("has no oneDNN or MKL verbose lines")
    file.write_text(LOG)
    expect(viewer_of(lab)).to_contain_text("oneDNN convolution forward takes 73%")
    file.write_text("gone again")
    expect(viewer_of(lab)).to_contain_text("has no oneDNN or MKL verbose lines")


def test_saving_a_second_view_and_a_rename_lose_nothing(lab):
    (file := lab.server.root / "kept.log").write_text(LOG)
    lab.start()
    lab.command("docmanager:open", path=file.name, factory=FACTORY)
    lab.wait_until_drawn(viewer_of(lab))
    lab.command("docmanager:save")
    expect(lab.page.locator(".jp-Dialog")).to_have_count(0)
    assert file.read_text() == LOG and not list(lab.server.root.rglob("kept-checkpoint*"))

    lab.command("docmanager:clone")
    lab.page.evaluate("[...jupyterapp.shell.widgets('main')].at(-1).close()")
    lab.tab("Primitives", viewer_of(lab))
    expect_kernels(lab, "kept.log")

    lab.page.evaluate("jupyterapp.serviceManager.contents.rename('kept.log', 'moved.log')")
    expect(viewer_of(lab).get_by_role("heading", name="moved.log")).to_be_visible()
    lab.wait_until_drawn(viewer_of(lab))
    expect_kernels(lab, "moved.log")
    # A look at the file may have been under way when it moved.
    lab.errors[:] = [one for one in lab.errors if "contents/kept.log" not in one]
    lab.command("application:close-all")
    expect_kernels(lab)


def test_a_folder_of_ranks_has_a_picker_and_totals(lab):
    (folder := lab.server.root / "job").mkdir()
    for rank in range(2):
        (folder / f"rank{rank}.log").write_text(LOG * (rank + 1))
    lab.start()
    lab.command("filebrowser:go-to-path", path="/")
    lab.command("filebrowser:refresh")
    lab.page.locator(".jp-DirListing-item", has_text="job").click(button="right")
    lab.page.get_by_role("menuitem", name=f"Open in {FACTORY}").click()
    lab.tab("Primitives", viewer := viewer_of(lab))
    expect(viewer.locator("select option:checked")).to_have_text("Rank 1, the slowest")
    viewer.get_by_role("combobox", name="Rank").select_option(label="All ranks")
    for text in ("All 2 ranks added up", "Totals for each rank"):
        expect(viewer).to_contain_text(text)


def test_what_a_cell_loads_appears_in_the_panel(lab):
    (lab.server.root / "loaded.log").write_text(LOG)
    lab.open(["import dlprof_jupyter as dl\nlog = dl.load('loaded.log')"])
    expect(lab.panel).to_contain_text("No profile yet")
    lab.run(0)
    expect(lab.panel).to_contain_text("oneDNN convolution forward takes 73%")
    expect(lab.panel.get_by_role("button", name="Re-run this cell")).to_have_count(0)
