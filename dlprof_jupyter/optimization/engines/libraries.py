"""Imports the engines' libraries, with their telemetry turned off first."""

import os
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

# They stay set, because the libraries read them again later and in the processes that they start.
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}
_SENDER = "openvino_telemetry"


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


@cache
def version_of(name: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return ""
