"""The saved form: gzip around a line that gives the version, then one JSON document."""

import gzip
import os
from typing import Any, Literal

import msgspec
import numpy as np
import pandas as pd

from dlprof_jupyter.base.errors import BadContent
from dlprof_jupyter.profiles.facts import Damage, Environment, Stats
from dlprof_jupyter.profiles.tables import (
    COUNT,
    FLAG,
    NUMBER,
    OPTIONAL_COUNT,
    REPEATED_TEXT,
    SCHEMAS,
    TEXT,
    from_columns,
)
from dlprof_jupyter.profiles.writing import write_files

MAGIC = b"dlprof-jupyter profile "
VERSION = 3
# The format in which a table first appeared, if not the first. Before that it is empty.
_ADDED_IN = {"call_sites": 2, "dataflow": 2, "lines": 3}


class Header(msgspec.Struct, kw_only=True):
    name: str
    source: Literal["run", "log", "trace"]
    wall_ms: float | None
    stats: Stats
    environment: Environment
    notes: list[str]
    damaged: list[Damage]


class _Coded(msgspec.Struct):
    names: list[str]
    codes: list[int]


class _Document(msgspec.Struct):
    header: Header
    tables: dict[str, dict[str, msgspec.Raw]]


_STORED: dict[str, Any] = {
    TEXT: list[str | None],
    COUNT: list[int],
    OPTIONAL_COUNT: list[int | None],
    NUMBER: list[float | None],
    FLAG: list[bool],
    REPEATED_TEXT: _Coded,
}


def write(path: str | os.PathLike[str], header: Header, tables: dict[str, pd.DataFrame]) -> None:
    document = _Document(
        header,
        {
            name: {
                column: _encode(table[column], dtype)
                for column, dtype in SCHEMAS[name].items()
                if column in table
            }
            for name, table in tables.items()
        },
    )
    body = b"%s%d\n%s" % (MAGIC, VERSION, msgspec.json.encode(document))
    write_files({path: gzip.compress(body, compresslevel=4, mtime=0)})


def parse(content: bytes | bytearray) -> tuple[Header, dict[str, pd.DataFrame]]:
    """Read what `write` wrote, already decompressed."""
    first_line, _, body = content.partition(b"\n")
    version = first_line.removeprefix(MAGIC)
    if not version.isdigit() or len(version) > 6 or int(version) < 1:
        raise BadContent("it is a saved profile with a damaged first line")
    if int(version) > VERSION:
        raise BadContent(
            f"it is a saved profile of format {int(version)}, newer than the format {VERSION} "
            "that this release reads; upgrade dlprof-jupyter"
        )
    try:
        document = msgspec.json.decode(body, type=_Document)
        stored: dict[str, Any] = {
            name: {} for name, first in _ADDED_IN.items() if int(version) < first
        }
        stored |= document.tables
        return document.header, {name: _table(name, stored[name]) for name in SCHEMAS}
    except KeyError as error:
        raise BadContent(f"it is a damaged saved profile (no table {error})") from error
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise BadContent(f"it is a damaged saved profile ({error})") from error


def _encode(column: "pd.Series[Any]", dtype: str) -> msgspec.Raw:
    stored: Any
    if dtype == REPEATED_TEXT:
        text = pd.Categorical(column)
        stored = _Coded(text.categories.tolist(), text.codes.tolist())
    else:
        stored = column.astype(object).where(column.notna(), None).tolist()
    return msgspec.Raw(msgspec.json.encode(stored))


def _table(name: str, stored: dict[str, msgspec.Raw]) -> pd.DataFrame:
    columns = {}
    for column, dtype in SCHEMAS[name].items():
        if column in stored:
            values = msgspec.json.decode(stored[column], type=_STORED[dtype])
            if dtype == REPEATED_TEXT:
                codes = np.array(values.codes, dtype=np.int64)
                values = pd.Categorical.from_codes(codes, categories=values.names)
            columns[column] = values
    if len({len(values) for values in columns.values()}) > 1:
        raise ValueError(f"the columns of {name} differ in length")
    return from_columns(name, columns)
