"""How soon the panel draws, in a real JupyterLab and Chromium.

PYTHONPATH=tests python -m benchmarks.panel
"""

import statistics
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from support.lab import Lab, LabServer, launch_chromium

PROJECT = Path(__file__).resolve().parents[1]
SETUP = f"""%load_ext dlprof_jupyter
import sys, time
sys.path.insert(0, {str(PROJECT)!r})
from benchmarks.workloads import build
from dlprof_jupyter.api.observers import observers
ready = []
observers.append(lambda *_: ready.append(time.time() * 1000))"""
CASES = {
    "ResNet-50, 5 steps": ("resnet50", "--memory", 5, 3),
    "tiny MLP, a million events": ("tiny_mlp", "--full", 1230, 3),
}
# Resolves to the time at which a page other than the present one has been painted.
NEXT_PAGE = """window.nextPage = (stage = 'drawn') => new Promise(resolve => {
    const find = () => document.querySelector(`#dlprof-panel .dlprof-page[data-${stage}]`);
    const before = find();
    const look = () => find() && find() !== before
        ? requestAnimationFrame(() => setTimeout(() => resolve(Date.now())))
        : setTimeout(look, 4);
    look();
}), null"""
SWITCH = """async title => {
    const tabs = [...document.querySelectorAll('#dlprof-panel [role=tab]')];
    const [drawn, started] = [nextPage(), Date.now()];
    tabs.find(tab => tab.textContent === title).click();
    return await drawn - started;
}"""


def measure(lab: Lab, name: str) -> None:
    workload, options, steps, rounds = CASES[name]
    cell = f"%%dlprof {options}\nfor _ in range({steps}): workload.step()"
    lab.open([f"{SETUP}\nworkload = build({workload!r})", cell, "print(ready[-1])"])
    lab.run(0)
    lab.page.evaluate(NEXT_PAGE)
    overviews, switches = [], {}
    for _ in range(rounds):
        lab.page.evaluate("window.drawn = Promise.all([nextPage('shown'), nextPage()]), null")
        lab.run(1)
        drawn = lab.page.evaluate("window.drawn")
        ready = float(lab.run(2))
        overviews.append([round(moment - ready) for moment in drawn])
        lab.page.wait_for_timeout(3000)
        titles = lab.panel.get_by_role("tab").all_inner_texts()
        for title in [*titles[1:], titles[0]]:
            switches.setdefault(title, []).append(lab.page.evaluate(SWITCH, title))
            lab.page.wait_for_timeout(300)
    medians = {title: statistics.median(times) for title, times in switches.items()}
    print(f"{name}: overview in view and whole after {overviews} ms; tabs {medians}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        server, browser = LabServer(Path(home)), launch_chromium(playwright)
        try:
            for case in CASES:
                session = Lab(browser, server)
                measure(session, case)
                session.page.close()
                server.stop_kernels()
        finally:
            server.stop()
