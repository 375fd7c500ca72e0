import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

SETUP = "import time, torch\n\ndef prepare():\n    time.sleep(0.6)"
CELL = "model = torch.nn.Linear(2, 2)\nprepare()\nmodel(torch.ones(2));"


@pytest.mark.own_page
def test_a_profiled_cell_shows_its_hot_lines_until_they_are_edited(lab):
    lab.open([SETUP, CELL])
    lab.run(0)
    lab.select(1)
    lab.command("dlprof-jupyter:profile-cell")
    marks = lab.cell(1).locator(".dlprof-heat")
    expect(marks.first).to_be_visible()
    lab.tab("Code")
    expect(lab.panel).to_contain_text("In [1]:4  time.sleep(0.6)")

    def is_marked(text):
        top = lab.cell(1).locator(".cm-line", has_text=text).bounding_box()["y"]
        return any(abs(mark.bounding_box()["y"] - top) < 5 for mark in marks.all())

    def edit(source):
        lab.on_notebook(f"panel.model.cells.get(1).sharedModel.updateSource({source});")

    assert is_marked("prepare()")
    edit(r"0, 0, 'pass\n'")
    assert is_marked("prepare()")
    start = len("pass\n") + CELL.index("prepare")
    edit(f"{start}, {start}, '# '")
    assert not is_marked("prepare()")
