"""torch's own compiler, ahead of time and with the weights frozen into its code."""

import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dlprof_jupyter.optimization.engines.engine import Engine, Loading, Session
from dlprof_jupyter.optimization.engines.program import Precision
from dlprof_jupyter.torch_compat.compiling import compile_frozen, load_frozen

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_FILE = "model.pt2"


class Inductor(Engine):
    name, title = "inductor", "Inductor"
    reads_onnx = gains_by_fixed_shapes = False

    def obstacle(self, precision: Precision) -> str | None:
        if not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "cl"))):
            return "it needs a C++ compiler"
        return super().obstacle(precision)

    def load(self, loading: Loading) -> Session:
        return _Session(loading.folder / _FILE)


def write_compiled(program: "ExportedProgram", folder: Path) -> None:
    compile_frozen(program, folder / _FILE)


class _Session(Session):
    def __init__(self, file: Path) -> None:
        self._run: Any = load_frozen(file)
        self._lock = threading.Lock()

    def bound(self, inputs: list[Tensor], outputs: list[Tensor]) -> Callable[[], object]:
        def run() -> None:
            with self._lock:
                results = self._run(list(inputs))
            for output, result in zip(outputs, results, strict=True):
                output.copy_(result)

        return run
