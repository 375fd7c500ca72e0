import pytest
from playwright.sync_api import expect

import dlprof_jupyter as dl
from dlprof_jupyter.machine.topology import read_topology

from support.gpu_steps import all_reduce, product, write
from support.lab import SETUP

pytestmark = pytest.mark.slow

QUICKLY = "import dlprof_jupyter.distributed.scaling as s; s._MOST_SECONDS = 0.3"
SCALE = """%%dlscale --model model --layouts 1x1 2x1
trainer.train(1)"""


def charts_in(lab, title):
    lab.tab(title)
    assert lab.panel.get_by_role("tabpanel").evaluate("tab => tab.scrollWidth <= tab.clientWidth")
    charts = lab.panel.get_by_role("img", name="Chart:").all()
    return [chart.get_attribute("aria-label").removeprefix("Chart: ") for chart in charts]


@pytest.mark.skipif(read_topology().usable < 2, reason="two ranks need two cores")
def test_the_scale_tab_shows_a_real_run(lab):
    lab.open([f"{SETUP}\n{QUICKLY}\nmodel = trainer.model", SCALE])
    lab.run(0)
    assert "has the highest throughput" in lab.run(1)
    assert charts_in(lab, "Scale") == ["Throughput", "One step on each rank", "Critical path"]
    expect(lab.panel).to_contain_text("torchrun --standalone")


def test_a_trace_gets_a_ranks_tab_and_a_simulation_tab(lab, tmp_path):
    steps = [product(1000), all_reduce(2500)], [product(3000), all_reduce(500)]
    paths = [str(write(tmp_path / f"{n}.json", step, rank=n)) for n, step in enumerate(steps)]
    dl.load(paths).save(lab.server.root / "job.dlprof")
    lab.open(["import dlprof_jupyter as dl", "dl.simulate('job.dlprof', bandwidth_scale=2)"])
    lab.run(0)
    lab.run(1)
    assert charts_in(lab, "Simulation") == ["Simulated step"]
    expect(lab.panel).to_contain_text("would take 3.27 ms instead of 3.52 ms")

    lab.command("docmanager:open", path="job.dlprof")
    viewer = lab.page.locator(".jp-Document .dlprof").last
    lab.tab("Ranks", viewer)
    expect(viewer).to_contain_text("Rank 1 is the straggler")
    expect(viewer.get_by_role("img", name="Chart: One step on each rank")).to_be_visible()
