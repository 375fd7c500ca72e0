"""A real JupyterLab on loopback, and a notebook in it driven through Chromium."""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from playwright.sync_api import expect

expect.set_options(timeout=45_000)

QUIET_LAB = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
}


def launch_chromium(playwright):
    names = ("chromium", "chromium-browser", "google-chrome")
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)))
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    return playwright.chromium.launch(executable_path=path, args=flags)


def kernel_environment():
    # ipykernel stops forwarding the output of subprocesses when it sees pytest's variable.
    environment = {name: text for name, text in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    environment["PYTHONPATH"] = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    # The same thread counts on every machine.
    environment["OMP_NUM_THREADS"] = "2"
    return environment


class LabServer:
    """Always under a URL prefix, so that every test covers one."""

    def __init__(self, home):
        self.home, self.root = home, home / "root"
        self.root.mkdir()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.origin, self.token = f"http://127.0.0.1:{port}", secrets.token_hex(16)
        self.url = f"{self.origin}/some/prefix"
        self.reset_settings()
        folders = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
            "IPYTHONDIR": "ipython",
        }
        arguments = [
            *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"),
            f"--IdentityProvider.token={self.token}",
            f"--ServerApp.root_dir={self.root}",
            "--ServerApp.base_url=/some/prefix/",
            "--LabApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",
        ]
        with (home / "lab.log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "jupyterlab", *arguments],
                env=kernel_environment() | {key: str(home / name) for key, name in folders.items()},
                stdout=log,
                stderr=log,
            )
        for _ in range(600):
            try:
                self.api("status")
                return
            except OSError:
                time.sleep(0.1)
        self.stop()
        raise RuntimeError((home / "lab.log").read_text())

    def api(self, path, method="GET"):
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(f"{self.url}/api/{path}", headers=headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.loads(reply.read() or "null")

    def set_settings(self, plugin, values):
        package, name = plugin.split(":")
        file = self.home / "settings" / package / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))

    def reset_settings(self):
        shutil.rmtree(self.home / "settings", ignore_errors=True)
        for plugin, values in QUIET_LAB.items():
            self.set_settings(plugin, values)

    def add_kernel(self, name, language="python", prelude=""):
        """An ipykernel that first runs `prelude`."""
        launch = f"{prelude}\nfrom ipykernel.kernelapp import launch_new_instance as go; go()"
        argv = [sys.executable, "-c", launch, "-f", "{connection_file}"]
        folder = self.home / "data" / "kernels" / name
        folder.mkdir(parents=True, exist_ok=True)
        spec = {"argv": argv, "display_name": name, "language": language}
        (folder / "kernel.json").write_text(json.dumps(spec))

    def write_notebook(self, name, cells, kernel="python3"):
        code = {"cell_type": "code", "metadata": {}, "execution_count": None, "outputs": []}
        notebook = {
            "cells": [{**code, "id": f"c{n}", "source": text} for n, text in enumerate(cells)],
            "metadata": {"kernelspec": {"name": kernel, "display_name": kernel}},
            "nbformat": 4,
            "nbformat_minor": 5,
        }
        (self.root / name).write_text(json.dumps(notebook))

    def stop_kernels(self):
        for session in self.api("sessions"):
            self.api(f"sessions/{session['id']}", "DELETE")

    def stop(self):
        self._process.terminate()
        self._process.wait(60)


class Lab:
    """One browser page. It notes every console error, foreign request and kernel request."""

    def __init__(self, browser, server, viewport=(1400, 900)):
        self.server = server
        self.page = browser.new_page(viewport={"width": viewport[0], "height": viewport[1]})
        self.panel = self.page.locator("#dlprof-panel")
        self.errors, self.foreign_requests, self.sent = [], [], []
        self._workspace = f"{server.url}/lab/workspaces/{secrets.token_hex(4)}"
        self.page.on("console", self._note_console)
        self.page.on("pageerror", lambda error: self.errors.append(f"{error}\n{error.stack}"))
        self.page.on("request", self._note_request)
        self.page.on("websocket", lambda ws: ws.on("framesent", lambda f: self.sent.append(f)))

    def _note_console(self, message):
        # Lab's own debugger complains whenever a notebook or kernel goes away under it.
        if message.type == "error" and "debugger" not in message.text.lower():
            self.errors.append(f"{message.text} at {message.location['url']}")

    def _note_request(self, request):
        if not request.url.startswith((self.server.origin, "data:", "blob:")):
            self.foreign_requests.append(request.url)

    def start(self, path=None):
        if self.page.url != "about:blank" and path is None:
            return
        tree = f"/tree/{path}" if path else ""
        self.page.goto(f"{self._workspace}{tree}?token={self.server.token}")
        self.wait_for_lab()

    def clear(self):
        """For the next test on this page."""
        self.page.evaluate("""async () => {
            jupyterapp.shell.collapseRight();
            for (const widget of [...jupyterapp.shell.widgets('main')]) widget.dispose();
            await jupyterapp.serviceManager.sessions.shutdownAll();
        }""")
        for noted in (self.errors, self.foreign_requests, self.sent):
            noted.clear()

    def wait_for_lab(self):
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def open(self, cells, kernel="python3", panel=True, name=None):
        name = name or f"{secrets.token_hex(4)}.ipynb"
        self.server.write_notebook(name, cells, kernel)
        if self.page.url == "about:blank":
            self.start(name)
        else:
            self.command("docmanager:open", path=name)
        self.wait_for_kernel(name)
        if panel:
            self.command("dlprof-jupyter:show-panel")
        return name

    def wait_for_kernel(self, name):
        self.page.wait_for_function(
            """name => {
                const context = jupyterapp.shell.currentWidget?.sessionContext;
                return context?.path === name && context.session?.kernel?.status === 'idle';
            }""",
            arg=name,
            timeout=60_000,
        )

    def command(self, name, **arguments):
        run = "async ([name, args]) => void await jupyterapp.commands.execute(name, args)"
        self.page.evaluate(run, [name, arguments])

    def on_notebook(self, body):
        """Runs JavaScript with `panel` as the notebook on show."""
        return self.page.evaluate(
            f"""async () => {{
                const panel = [...jupyterapp.shell.widgets('main')]
                    .find(widget => widget.isVisible && widget.content?.activeCell);
                {body}
            }}"""
        )

    def cell(self, index):
        return self.page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-Cell").nth(index)

    def select(self, index):
        self.on_notebook(f"panel.content.activeCellIndex = {index};")

    def run(self, index, wait=True):
        """Returns the cell's output as text."""
        self.select(index)
        verb = "await" if wait else "void"
        self.on_notebook(f"{verb} jupyterapp.commands.execute('notebook:run-cell');")
        # From the model, because Lab renders output a moment after the cell has ended.
        outputs = self.on_notebook(f"return panel.model.cells.get({index}).outputs.toJSON();")
        texts = (one.get("text") or one.get("data", {}).get("text/plain", "") for one in outputs)
        return "".join("".join(text) for text in texts).strip()

    def slider(self, kind):
        return self.panel.get_by_label(f"{kind}-op threads")

    def tab(self, title, within=None):
        within = within or self.panel
        within.locator(f'.dlprof-questions [title*="{title}"]').click()
        within.get_by_role("tab", name=title).click()
        expect(within.get_by_role("tabpanel")).to_have_attribute("aria-label", title)
        if title != "History":
            self.wait_until_drawn(within)

    def tab_titles(self, within=None):
        questions = (within or self.panel).locator(".dlprof-questions button").all()
        return [title for one in questions for title in one.get_attribute("title").split(", ")]

    def wait_until_drawn(self, within=None):
        expect((within or self.panel).locator(".dlprof-page[data-drawn]")).to_be_visible()

    def requests_sent(self, kind):
        pattern = re.compile(rf'"type":"{kind}"'.encode())
        frames = (frame if isinstance(frame, bytes) else frame.encode() for frame in self.sent)
        return sum(bool(pattern.search(frame)) for frame in frames)


SETUP = """%load_ext dlprof_jupyter
import time, torch
from support.models import Trainer
trainer = Trainer()"""
PROFILE = "%%dlprof -q --memory\ntrainer.train(4)"
READ_THREADS = "print(torch.get_num_threads(), torch.get_num_interop_threads())"
