"""Photographs every view in both themes, narrow and wide, into screenshots/.

PYTHONPATH=tests .venv/bin/python scripts/screenshots.py [TAB...]
"""

import json
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Locator, sync_playwright

from support.lab import Lab, LabServer, launch_chromium

PROJECT = Path(__file__).resolve().parents[1]
OUT = PROJECT / "screenshots"


def photograph_views(lab: Lab, explorer: Locator, prefix: str) -> None:
    lab.tab("History", explorer)
    for tick in explorer.get_by_role("checkbox").all()[:2]:
        tick.check()
    explorer.get_by_role("button", name="Compare", exact=True).click()
    for title in sys.argv[1:] or lab.tab_titles(explorer):
        lab.tab(title, explorer)
        for _ in range(2):
            closed = explorer.locator("[aria-expanded=false]")
            if closed.count():
                closed.first.click()
        explorer.get_by_role("tabpanel").evaluate("body => body.scrollTop = 0")
        lab.page.mouse.move(0, 0)
        lab.page.wait_for_timeout(300)
        explorer.screenshot(path=OUT / f"{prefix}-{title.lower()}.png")


def main() -> None:
    example = json.loads((PROJECT / "examples/quickstart.ipynb").read_text())
    setup = next("".join(c["source"]) for c in example["cells"] if c["cell_type"] == "code")
    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        server = LabServer(Path(home))
        try:
            lab = Lab(launch_chromium(playwright), server, viewport=(1400, 860))
            cells = [setup, "%%dlprof --memory\ntrain_one_epoch()", "%dltune intra=1"]
            cells.append("%%dltune --budget 8\nmodel(torch.randn(8, 3, 32, 32))")
            lab.open(cells, name="training.ipynb")
            lab.command("application:toggle-left-area")
            lab.run(0)
            lab.panel.screenshot(path=OUT / "empty.png")
            lab.run(1)
            lab.wait_until_drawn()
            lab.cell(0).locator(".jp-InputCollapser").click()
            lab.select(1)
            lab.page.wait_for_timeout(1000)
            lab.page.screenshot(path=OUT / "lab.png")
            lab.run(2)
            lab.run(1)
            lab.tab("Projection")
            lab.panel.get_by_role("button", name="Project", exact=True).click()
            lab.page.wait_for_timeout(4000)
            lab.panel.screenshot(path=OUT / "projecting.png")
            lab.run(3)
            lab.page.set_viewport_size({"width": 1200, "height": 1400})
            for size in ("narrow", "wide"):
                if size == "wide":
                    lab.command("application:toggle-right-area")
                    lab.command("dlprof-jupyter:open-in-main-area")
                    lab.command("application:set-mode", mode="single-document")
                explorer = lab.panel if size == "narrow" else lab.page.locator("#dlprof-main")
                for theme in ("Light", "Dark"):
                    lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
                    lab.page.wait_for_timeout(2500)
                    photograph_views(lab, explorer, f"{size}-{theme.lower()}")
            print(*lab.errors, sep="\n")
        finally:
            server.stop()


if __name__ == "__main__":
    main()
