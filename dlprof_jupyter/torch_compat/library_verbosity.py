"""Switches the logs of oneDNN and MKL on, and back to what the user had.

torch sets only a level. oneDNN also has flags, a filter and timestamps, which it reads from the
environment once and offers no way to read or set. MKL may have a file to write to.
"""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dlprof_jupyter.torch_compat.static_variables import Variable, static_variables, torch_library

_C: Any = torch._C

# From oneDNN's src/common/verbose.cpp: the flags, the timestamps and the filter.
_ONEDNN_STATE = {
    "_ZN4dnnl4implL7verboseE": 8,
    "_ZN4dnnl4implL17verbose_timestampE": 2,
    "_ZZN4dnnl4impl11get_verboseENS0_9verbose_t9flag_kindENS0_11component_t9flag_kindEE5flags": 4,
}
_LEVELS = {"", "0", "1", "2", "none", "error", "profile", "profile_exec"}
_EXEC_AND_CREATE = 2


def onednn_setting() -> str:
    """As `NAME=value`, or empty."""
    names = ("ONEDNN_VERBOSE", "DNNL_VERBOSE")
    return next((f"{name}={os.environ[name]}" for name in names if os.environ.get(name)), "")


def can_switch_onednn() -> bool:
    """Whether it can be made to log every call, and then be put back as it was."""
    asked = onednn_setting().partition("=")[2].lower().split(",")
    return _LEVELS.issuperset(asked) or _onednn_state() is not None


def can_switch_mkl() -> bool:
    return not os.environ.get("MKL_VERBOSE_OUTPUT_FILE") or _mkl_file_name() is not None


@contextmanager
def onednn_logging(level_before: int) -> Iterator[None]:
    """oneDNN must have run before, or it would never read the user's setting."""
    state = (onednn_setting() and _onednn_state()) or []
    saved = [variable.raw for variable in state]
    try:
        _C._verbose.mkldnn_set_verbose(_EXEC_AND_CREATE)
        if state:
            _, timestamps, components = state
            timestamps.raw, components.raw = b"\1\1", b"\xff" * 4
        yield
    finally:
        _C._verbose.mkldnn_set_verbose(level_before)
        for variable, value in zip(state, saved, strict=True):
            variable.raw = value


@contextmanager
def mkl_logging(level_before: int, level: int = 1) -> Iterator[None]:
    try:
        _C._verbose.mkl_set_verbose(level)
        yield
    finally:
        _C._verbose.mkl_set_verbose(level_before)


@contextmanager
def mkl_printing_to_stdout() -> Iterator[None]:
    """MKL opens its file by name for each line, and prints if the name is empty."""
    name = _mkl_file_name() or ctypes.create_string_buffer(1)
    first = name.raw
    try:
        name.raw = b"\0"
        yield
    finally:
        name.raw = first


@contextmanager
def onednn_choosing_timestamps() -> Iterator[None]:
    """oneDNN reads this variable once, when it first prints a call."""
    name = "ONEDNN_VERBOSE_TIMESTAMP"
    previous = os.environ.get(name)
    if not (onednn_setting() and _onednn_state()):
        os.environ[name] = "1"
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = previous


@functools.cache
def _onednn_state() -> list[Variable] | None:
    return static_variables(_ONEDNN_STATE)


@functools.cache
def _mkl_file_name() -> Variable | None:
    """Its first byte."""
    if (library := torch_library()) is None:
        return None
    try:
        getter = ctypes.CDLL(library[0]).mkl_serv_verbose_output_file_mode
    except (OSError, AttributeError):
        return None
    getter.restype = ctypes.c_void_p
    return (ctypes.c_char * 1).from_address(address) if (address := getter()) else None
