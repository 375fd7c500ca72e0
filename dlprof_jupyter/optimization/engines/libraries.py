"""Imports the engines' libraries, with their telemetry turned off first."""

import os
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

# They stay set, because the libraries read them again later and in the processes that they start.
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}
_SENDER = "openvino_telemetry"
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@cache
def library(name: str) -> Any:
    os.environ.update(_NO_TELEMETRY)
    # Older senders ignore the variable. OpenVINO and NNCF do without one that fails to import.
    is_blocked = _SENDER not in sys.modules
    sys.modules.setdefault(_SENDER, None)  # type: ignore[arg-type]
    try:
        loaded = import_module(name)
    finally:
        if is_blocked:
            del sys.modules[_SENDER]
    if name.partition(".")[0] == "onnxruntime":
        # For the case that it had started before the variable was set.
        sys.modules["onnxruntime"].disable_telemetry_events()
    return loaded


def advice_on_missing(*names: str) -> str | None:
    missing = [name for name in names if find_spec(name) is None]
    if not missing:
        return None
    return f"it needs the engines extra, or: pip install {' '.join(missing)}"


def is_installed(module_name: Any) -> bool:
    """Otherwise it is the user's own code."""
    package = str(module_name).partition(".")[0]
    if package in sys.stdlib_module_names or package == "dlprof_jupyter":
        return True
    # A kernel's __main__ may be the launcher's file.
    file = package != "__main__" and vars(sys.modules.get(package, object)).get("__file__")
    return bool(file and file.startswith(_LIBRARIES))


@cache
def version_of(name: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return ""
