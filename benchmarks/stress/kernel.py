"""A kernel with folders of its own, the long operations, and the checks that follow each."""

import ast
import os
import shutil
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil
from jupyter_client.manager import start_new_kernel

IN_WORKERS = {
    "graph_width": "dl.graph_width(step)",
    "project": "profile.project()",
    "predict": "dl.predict(step)",
    "tune": "dl.tune(step, budget=8)",
    "plan_sharding": "dl.plan_sharding([(1000, 8)] * 3, [torch.ones(64, 4).long()] * 3)",
    "scale": "dl.scale(step, model, layouts=[(2, 1)], budget=2)",
    "optimize": "dl.optimize(step, model, optimizer, budget=40)",
}
OPERATIONS = {
    "profile": "%%dlprof\nfor _ in range(300):\n    profiled()",
    "files": "profile.save('kept.dlprof'); dl.load('kept.dlprof')",
    **IN_WORKERS,
}
_OUR_ERRORS = ("DlprofError", "TrialError", "WorkerLost", "UsageError")


class Kernel:
    """Its working folder, TMPDIR and cache are all under `folder`, unless `cache` is given."""

    def __init__(self, folder: Path, cache: Path | None = None) -> None:
        self.home, self.cache = folder / "home", cache or folder / "cache"
        self._temporary = str(folder / "tmp")
        for path in (self.home, folder / "tmp"):
            path.mkdir(parents=True)
        environment = os.environ | {"TMPDIR": self._temporary, "DLPROF_CACHE": str(self.cache)}
        self._manager, self._client = start_new_kernel(env=environment, cwd=self.home)
        self.process = psutil.Process(self._manager.provisioner.pid)
        self.message = ""

    def __enter__(self) -> "Kernel":
        self.must_run("%load_ext dlprof_jupyter")
        self.must_run(Path(__file__).with_name("inside.py").read_text())
        return self

    def __exit__(self, *_: object) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)

    def run(self, code: str) -> str:
        """ "ok", or the name of the error, whose text is then in `message`."""
        reply = self._execute(code)
        self.message = reply.get("evalue", "")
        return str(reply.get("ename", "ok"))

    def must_run(self, code: str) -> float:
        """The seconds that it took."""
        started = time.monotonic()
        assert self.run(code) == "ok", self.message
        return time.monotonic() - started

    def value(self, expression: str) -> Any:
        answer = self._execute("", user_expressions={"it": f"repr({expression})"})
        found = answer["user_expressions"]["it"]
        assert found["status"] == "ok", found["evalue"]
        return ast.literal_eval(ast.literal_eval(found["data"]["text/plain"]))

    def forget_measurements(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)

    def helpers(self) -> list[psutil.Process]:
        """By their environment, which also finds those whose parent has died."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TMPDIR") == self._temporary and process != self.process:
                    found.append(process)
        return found

    def checked(self, code: str, causes: Iterable[str] = ()) -> str:
        """Runs it, and looks at what is left. An error of ours must name one of `causes`."""
        outcome = self.run(code)
        if left := psutil.wait_procs(self.helpers(), timeout=2)[1]:
            return f"LEFT RUNNING {left}"
        if changes := self.value("changes()"):
            return f"CHANGED {changes}"
        if outcome in ("ok", "KeyboardInterrupt"):
            return outcome
        if outcome in _OUR_ERRORS and any(cause in self.message for cause in causes):
            return "cause named"
        return f"UNEXPLAINED {outcome}: {self.message}"

    def _execute(self, code: str, **options: Any) -> dict[str, Any]:
        options |= {"output_hook": lambda _: None, "timeout": 3600, "stop_on_error": False}
        return dict(self._client.execute_interactive(code, **options)["content"])


def finish(outcomes: Iterable[str]) -> NoReturn:
    sys.exit(any(outcome.split()[0].isupper() for outcome in outcomes))
