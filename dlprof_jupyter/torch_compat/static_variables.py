"""Finds variables that torch's library does not export, through its ELF symbol table."""

import ctypes
import mmap
import re
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dlprof_jupyter.machine.cgroups import read_text

_SYMBOL_TABLE = 2
_SECTION = struct.Struct("<4xI16xQQI20x")
_SYMBOL = np.dtype([("name", "<u4"), ("_", "V4"), ("address", "<u8"), ("size", "<u8")])

Variable = ctypes.Array[ctypes.c_char]


def torch_library() -> tuple[str, int] | None:
    """Its path, and the address that it was loaded at."""
    maps = read_text(Path("/proc/self/maps"))
    found = re.search(r"^(\w+)-\w+ ...p 0+ \S+ \d+ +(/.*/libtorch_cpu\.so)$", maps, re.MULTILINE)
    return (found[2], int(found[1], 16)) if found else None


def static_variables(sizes: Mapping[str, int]) -> list[Variable] | None:
    """The bytes of each, by mangled name. None unless all are there, with these sizes."""
    if (library := torch_library()) is None:
        return None
    path, base = library
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf:
            if elf[:6] != b"\x7fELF\x02\x01":
                return None
            start, count = struct.unpack_from("<Q12xH", elf, 40)
            sections = list(_SECTION.iter_unpack(elf[start : start + count * _SECTION.size]))
            ((_, offset, length, link),) = (one for one in sections if one[0] == _SYMBOL_TABLE)
            symbols = np.frombuffer(elf[offset : offset + length], _SYMBOL)
            _, names, length, _ = sections[link]
            variables = []
            for name, size in sizes.items():
                place = elf.find(f"\0{name}\0".encode(), names, names + length)
                if place < 0:
                    return None
                named = symbols[symbols["name"] == place + 1 - names]
                (address,) = named["address"][named["size"] == size]
                variables.append((ctypes.c_char * size).from_address(base + int(address)))
            return variables
    except (OSError, ValueError, struct.error):
        return None
