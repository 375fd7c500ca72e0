"""A real kernel with folders of its own."""

import ast
import os
import time
from pathlib import Path
from typing import Any, Self

import psutil
from jupyter_client.manager import start_new_kernel


class PlainKernel:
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

    def __enter__(self) -> Self:
        self.must_run("%load_ext dlprof_jupyter")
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

    def _execute(self, code: str, **options: Any) -> dict[str, Any]:
        options |= {"output_hook": lambda _: None, "timeout": 3600, "stop_on_error": False}
        return dict(self._client.execute_interactive(code, **options)["content"])
