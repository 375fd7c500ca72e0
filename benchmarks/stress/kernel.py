"""The long operations, and the checks that follow each."""

import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

import psutil

from benchmarks.kernel import PlainKernel

IN_WORKERS = {
    "graph_width": "dl.graph_width(step)",
    "project": "profile.project()",
    "predict": "dl.predict(step)",
    "tune": "dl.tune(step, budget=8)",
    "plan_sharding": "dl.plan_sharding([(1000, 8)] * 3, [torch.ones(64, 4).long()] * 3)",
    "scale": "dl.scale(step, model, layouts=[(2, 1)], budget=2)",
    "optimize": "dl.optimize(step, model, optimizer, budget=40)",
    "dlopt": "optimized_cell()",
    "engine_search": "dl.optimize(answer, server, only=('onnxruntime', 'openvino'), budget=90)",
    "engine_calls": "answers_in('openvino')",
}
OPERATIONS = {
    "profile": "%%dlprof\nfor _ in range(300):\n    profiled()",
    "files": "profile.save('kept.dlprof'); dl.load('kept.dlprof')",
    **IN_WORKERS,
}
_OUR_ERRORS = ("DlprofError", "TrialError", "WorkerLost", "UsageError")


class Kernel(PlainKernel):
    def __enter__(self) -> Self:
        super().__enter__().must_run(Path(__file__).with_name("inside.py").read_text())
        return self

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


def finish(outcomes: Iterable[str]) -> NoReturn:
    sys.exit(any(outcome.split()[0].isupper() for outcome in outcomes))
