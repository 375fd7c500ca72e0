import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

# A sleep that the remedy ends decides the races.
MODEL = """%load_ext dlprof_jupyter
import time, torch
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.changes import remedies_on
catalogue = dict(REMEDIES)
REMEDIES.clear()
REMEDIES["channels_last"] = catalogue["channels_last"]
class Net(torch.nn.Sequential):
    def forward(self, images):
        time.sleep(0.005 if "channels_last" in remedies_on(self) else 0.05)
        return super().forward(images)
net, runs = Net(torch.nn.Conv2d(3, 4, 1)), []"""
LOOP = """for _ in range(10):
    runs.append(net(torch.ones(2, 3, 8, 8)).sum().item())"""
STATE = "print('state', len(runs), sorted(remedies_on(net)))"


def test_from_a_profile_to_a_faster_cell_and_back(lab):
    lab.open(
        [
            MODEL,
            f"%%dlprof\n{LOOP}",
            STATE,
            f"%%dlopt -o result\n{LOOP}",
            "REMEDIES.update(catalogue)",
        ]
    )
    lab.run(0)
    lab.run(1)
    lab.panel.get_by_role("button", name="Make it faster").click()
    expect(lab.panel).to_contain_text("Trying channels_last", timeout=120_000)
    expect(lab.panel).to_contain_text("The remedies are applied.", timeout=120_000)
    expect(lab.panel).to_contain_text("The whole job: about")
    lab.run(2)
    expect(lab.cell(2)).to_contain_text("state 10 ['channels_last']")

    lab.panel.get_by_role("button", name="Undo").click()
    expect(lab.panel).to_contain_text("The remedies are not applied.")
    lab.run(2)
    expect(lab.cell(2)).to_contain_text("state 10 []")
    lab.panel.get_by_role("button", name="Apply").click()
    expect(lab.panel).to_contain_text("The remedies are applied.")

    # The magic goes on from the button's search, and takes its place.
    lab.run(3, wait=False)
    expect(lab.cell(3)).to_contain_text("`result.undo()` takes the remedies out", timeout=120_000)
    lab.run(2)
    expect(lab.cell(2)).to_contain_text("state 10 ['channels_last']")
    lab.run(4)
