"""Compiles a library for this torch and this processor, and keeps it in the cache."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from dlprof_jupyter.machine.store import cache_folder
from dlprof_jupyter.torch_compat.extensions import (
    TORCH_FOLDER,
    build_identity,
    compiler_flags,
    header_flags,
)

FOLDER = "native-1"
_SOURCES = Path(__file__).with_name("cpp")
_VECTOR_FLAGS = {
    "AVX2": ["-mavx2", "-mfma"],
    "AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"],
}
_IS_MAC = sys.platform == "darwin"


class Unavailable(Exception):
    """What is missing, in words for the user."""


def built(name: str) -> Path:
    """Its file is named after all that it depends on, so it cannot meet another torch."""
    flags = [*_flags(), *_VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ())]
    sources = [_SOURCES / f"{name}.cpp", *sorted(_SOURCES.glob("*.h"))]
    facts = (build_identity(), platform.machine(), platform.libc_ver(), flags)
    digest = hashlib.sha256(b"".join([repr(facts).encode(), *map(Path.read_bytes, sources)]))
    library = cache_folder() / FOLDER / f"{name}-{digest.hexdigest()[:24]}.so"
    if not library.exists():
        try:
            _build(sources[0], flags, library)
        except OSError as error:
            raise Unavailable(f"the native code could not be built: {error}") from error
    return library


def _flags() -> list[str]:
    # No -ffast-math: infinities and NaN must behave as they do in torch.
    flags = ["-O2", "-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-ffp-contract=fast", "-w"]
    return [*flags, *["-Xpreprocessor"] * _IS_MAC, "-fopenmp", *compiler_flags()]


def _build(source: Path, flags: list[str], library: Path) -> None:
    if os.name != "posix":
        raise Unavailable("the native code is for Linux and macOS")
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "c++"]
    if not (compiler := next(filter(None, map(shutil.which, names)), None)):
        raise Unavailable(f"the native code needs a C++ compiler, and {names[0]} was not found")
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        code, linked = Path(folder, "code.o"), Path(folder, library.name)
        _run(folder, compiler, *flags, *header_flags(), "-c", source, "-o", code)
        # OpenMP is not named, so that its symbols come from the runtime that torch has loaded.
        libraries = [f"-L{TORCH_FOLDER / 'lib'}", "-ltorch_cpu", "-lc10"]
        late = ["-undefined", "dynamic_lookup"] * _IS_MAC
        _run(folder, compiler, "-shared", code, *libraries, *late, "-o", linked)
        linked.replace(library)


def _run(folder: str, *command: str | Path) -> None:
    with subprocess.Popen(
        command,
        env={**os.environ, "TMPDIR": folder},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        try:
            lines = process.communicate()[0].splitlines()
        except BaseException:
            # The driver alone would leave the compiler proper running.
            with suppress(psutil.Error):
                driver = psutil.Process(process.pid)
                for one in (*driver.children(recursive=True), driver):
                    one.kill()
            raise
    if process.returncode:
        cause = next((line for line in lines if "error" in line), " ".join(lines[-1:]))
        raise Unavailable(f"{Path(command[0]).name} cannot build the native code: {cause:.300}")
