"""Loads each library at most once in a process."""

import ctypes
import os
from typing import Any, NamedTuple

import torch

from dlprof_jupyter.native.building import Unavailable, built


class Library(NamedTuple):
    operators: Any
    """Its namespace in `torch.ops`."""
    functions: ctypes.PyDLL


_found: dict[str, Library | str] = {}


def library(name: str) -> Library | None:
    found = _find(name)
    return None if isinstance(found, str) else found


def obstacle(name: str) -> str | None:
    """Why there is no such library."""
    found = _find(name)
    return found if isinstance(found, str) else None


def _find(name: str) -> Library | str:
    if os.environ.get("DLPROF_NATIVE") == "0":
        return "DLPROF_NATIVE=0 turns the native code off"
    if name not in _found:
        try:
            _found[name] = Library(getattr(torch.ops, f"dlprof_{name}"), _loaded(name))
        except Unavailable as error:
            _found[name] = str(error)
        except OSError as error:
            _found[name] = f"the native code cannot be loaded: {error}"
    return _found[name]


def _loaded(name: str) -> ctypes.PyDLL:
    try:
        return ctypes.PyDLL(str(file := built(name)))
    except OSError:
        # It may be damaged, or from a machine that shares the cache and has a newer compiler.
        file.unlink(missing_ok=True)
        return ctypes.PyDLL(str(built(name)))
