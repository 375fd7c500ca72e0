"""Code that reads tensors without asking them, and so would misread special ones.

torch's own entries of that kind are intercepted. The rest cannot be, and a model can reach it in
ways that no analysis follows, so what counts is whether the process holds any.
"""

import gc
import mmap
import os
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader
from types import ModuleType
from typing import Any

from dlprof_jupyter.torch_compat.raw_entries import before_raw_entries, is_to_dlpack_held

_OF_THE_CALLER = "DLPROF_RAW_READER"

# Native code gets at the tensor inside a Python object only through these symbols of torch.
_UNWRAPS_TENSORS = re.compile(
    rb"THPVariable(?:Class|_Check|_Unpack)|type_caster(?:IN2at6Tensor|@VTensor@at)|toIValue"
)


class RawReaders:
    """`prepare` makes the given values ordinary, and `retreat` all that are special."""

    def __init__(self, prepare: Callable[[Any], object], retreat: Callable[[], object]) -> None:
        self._retreat = retreat
        before_raw_entries(prepare)
        self._watch_imports()
        self.found = readers_in_process()

    def _watch_imports(self) -> None:
        create = ExtensionFileLoader.create_module

        def create_module(loader: ExtensionFileLoader, spec: Any) -> ModuleType:
            module = create(loader, spec)
            if _reads_tensors(spec.name, loader.path):
                self.found.append(spec.name)
                self._retreat()
            return module

        ExtensionFileLoader.create_module = create_module  # type: ignore[method-assign,assignment]


def readers_in_process() -> list[str]:
    # Not sys.modules, which lacks what cpp_extension.load has built.
    spaces = [vars(one) for one in gc.get_objects() if type(one) is ModuleType]
    files = ((str(one.get("__name__")), str(one.get("__file__"))) for one in spaces)
    found = [name for name, path in files if _reads_tensors(name, path)]
    found += ["to_dlpack"] * is_to_dlpack_held()
    return found or os.environ.get(_OF_THE_CALLER, "").split()


def environment_of_workers() -> dict[str, str]:
    """They must hold back as this process will, or they would time what the user does not get."""
    return {_OF_THE_CALLER: found[0]} if (found := readers_in_process()) else {}


def limit_in_words() -> str:
    if not (found := readers_in_process()):
        return ""
    return f"{found[0]} can read tensors unasked, so this acts only inside an nn.Sequential."


def _reads_tensors(name: str, path: str) -> bool:
    is_trusted = name.partition(".")[0] in (*sys.stdlib_module_names, "torch", "functorch")
    return path.endswith(tuple(EXTENSION_SUFFIXES)) and not is_trusted and _unwraps_tensors(path)


@cache
def _unwraps_tensors(path: str) -> bool:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(b"torch_python") >= 0 and bool(_UNWRAPS_TENSORS.search(data))
    except OSError:
        return True
