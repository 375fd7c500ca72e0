"""The columns of every table, and their types."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

PHASES = ("data", "forward", "loss", "backward", "optimizer", "other")

TEXT, COUNT, NUMBER, FLAG, REPEATED_TEXT = "object", "int64", "float64", "bool", "category"
OPTIONAL_COUNT = "Int64"

SCHEMAS: dict[str, dict[str, str]] = {
    "phases": {"phase": TEXT, "total_ms": NUMBER},
    "modules": {
        "path": TEXT,
        "type": TEXT,
        "calls": COUNT,
        "forward_ms": NUMBER,
        "backward_ms": NUMBER,
        "self_forward_ms": NUMBER,
        "self_backward_ms": NUMBER,
        "parent": TEXT,
        "recorded_calls": COUNT,
        "calls_error": NUMBER,
        "rank": OPTIONAL_COUNT,
    },
    "ops": {
        "name": TEXT,
        "shapes": TEXT,
        "phase": TEXT,
        "calls": COUNT,
        "self_ms": NUMBER,
        "total_ms": NUMBER,
        "flops": NUMBER,
        "bytes": NUMBER,
        "dtypes": TEXT,
        "kind": TEXT,
        "device_ms": NUMBER,
        "recorded_calls": COUNT,
        "calls_error": NUMBER,
        "name_calls_error": NUMBER,
        "rank": OPTIONAL_COUNT,
    },
    "call_sites": {
        "site": COUNT,
        "parent": OPTIONAL_COUNT,
        "name": TEXT,
        "kind": TEXT,
        "shapes": TEXT,
        "strides": TEXT,
        "dtypes": TEXT,
        "arguments": TEXT,
        "module": TEXT,
        "phase": TEXT,
        "calls": NUMBER,
        "self_ms": NUMBER,
        "total_ms": NUMBER,
        "flops": NUMBER,
        "bytes": NUMBER,
        "rank": OPTIONAL_COUNT,
    },
    "dataflow": {
        "site": COUNT,
        "inputs": TEXT,
        "inner": TEXT,
        "piece": COUNT,
        "rank": OPTIONAL_COUNT,
    },
    "primitives": {
        "library": TEXT,
        "kind": TEXT,
        "direction": TEXT,
        "implementation": TEXT,
        "problem": TEXT,
        "op": TEXT,
        "calls": COUNT,
        "total_ms": NUMBER,
        "flops": NUMBER,
        "bytes": NUMBER,
        "op_shapes": TEXT,
        "phase": TEXT,
        "dtype": TEXT,
        "layout": TEXT,
        "post_ops": TEXT,
        "create_ms": NUMBER,
        "cache_misses": OPTIONAL_COUNT,
        "engine": TEXT,
        "propagation": TEXT,
        "descriptors": TEXT,
        "attributes": TEXT,
        "auxiliary": TEXT,
        "recorded_calls": COUNT,
        "calls_error": NUMBER,
        "name_calls_error": NUMBER,
        "rank": OPTIONAL_COUNT,
    },
    "partitions": {
        "kind": TEXT,
        "ops": TEXT,
        "calls": COUNT,
        "total_ms": NUMBER,
        "calls_error": NUMBER,
        "rank": OPTIONAL_COUNT,
    },
    "kernels": {
        "name": TEXT,
        "calls": COUNT,
        "total_ms": NUMBER,
        "op": TEXT,
        "phase": TEXT,
        "message_bytes": NUMBER,
        "recorded_calls": COUNT,
        "calls_error": NUMBER,
        "name_calls_error": NUMBER,
        "rank": OPTIONAL_COUNT,
    },
    "steps": {
        "step": COUNT,
        "start_ms": NUMBER,
        "total_ms": NUMBER,
        "recorded": FLAG,
        "warmup": FLAG,
        "kind": REPEATED_TEXT,
        "samples": OPTIONAL_COUNT,
        "tokens": OPTIONAL_COUNT,
        "padding": OPTIONAL_COUNT,
        "rank": OPTIONAL_COUNT,
    },
    "lines": {
        "file": TEXT,
        "line": OPTIONAL_COUNT,
        "function": TEXT,
        "code": TEXT,
        "phase": TEXT,
        "total_ms": NUMBER,
        "samples": COUNT,
        "call": TEXT,
        "inside": TEXT,
        "outer_file": TEXT,
        "outer_line": OPTIONAL_COUNT,
        "outer_code": TEXT,
        "rank": OPTIONAL_COUNT,
    },
    "memory": {
        "op": TEXT,
        "module": TEXT,
        "phase": TEXT,
        "at_peak_bytes": COUNT,
        "allocated_bytes": COUNT,
        "allocations": COUNT,
        "rank": OPTIONAL_COUNT,
    },
    "memory_curve": {"time_ms": NUMBER, "bytes": COUNT, "rank": OPTIONAL_COUNT},
    "events": {
        "name": REPEATED_TEXT,
        "kind": REPEATED_TEXT,
        "detail": REPEATED_TEXT,
        "phase": REPEATED_TEXT,
        "thread": REPEATED_TEXT,
        "depth": COUNT,
        "start_ms": NUMBER,
        "total_ms": NUMBER,
        "launch": OPTIONAL_COUNT,
        "message_bytes": NUMBER,
        "rank": OPTIONAL_COUNT,
    },
}

_BLANK: dict[str, Any] = {COUNT: 0, FLAG: False}


def from_columns(table: str, columns: Mapping[str, Any]) -> pd.DataFrame:
    """A table with every column of its schema; columns that are not given are unknown."""
    length = max(map(len, columns.values()), default=0)
    if not length:
        return _empty(table).copy()
    return _built(table, columns, length)


def from_rows(table: str, rows: Iterable[Mapping[str, Any]] = ()) -> pd.DataFrame:
    listed = list(rows)
    names = {name for row in listed for name in row}
    return from_columns(table, {name: [row.get(name) for row in listed] for name in names})


def stacked(table: str, parts: list[pd.DataFrame]) -> pd.DataFrame:
    filled = [part for part in parts if len(part)]
    if not filled:
        return from_rows(table)
    whole = pd.concat(filled, ignore_index=True)
    return from_columns(table, {name: whole[name] for name in whole.columns})


@cache
def _empty(table: str) -> pd.DataFrame:
    return _built(table, {}, 0)


def _built(table: str, columns: Mapping[str, Any], length: int) -> pd.DataFrame:
    index = pd.RangeIndex(length)
    series = {}
    for name, dtype in SCHEMAS[table].items():
        values = columns[name] if name in columns else _blank(dtype, length)
        values = values.array if isinstance(values, pd.Series) else values
        if dtype == REPEATED_TEXT:
            series[name] = pd.Series(_canonical(values), index)
        else:
            series[name] = pd.Series(values, index, dtype)
    return pd.DataFrame(series, copy=False)


def _blank(dtype: str, length: int) -> Any:
    if dtype == OPTIONAL_COUNT:
        return pd.arrays.IntegerArray(np.zeros(length, COUNT), np.ones(length, FLAG))
    return [_BLANK.get(dtype)] * length


def _canonical(values: Any) -> pd.Categorical:
    """Only the names in use, sorted, so that equal content gives equal tables."""
    text = pd.Categorical(values)
    names = text.categories.tolist()
    in_use = np.flatnonzero(np.bincount(text.codes.astype(np.intp) + 1, minlength=1)[1:])
    order = sorted(in_use, key=names.__getitem__)
    # The extra last entry is where the code of a missing value, -1, leads.
    recoded = np.full(len(names) + 1, -1)
    recoded[order] = np.arange(len(order))
    categories = pd.Index([names[code] for code in order], dtype=object)
    return pd.Categorical.from_codes(recoded[text.codes], categories)
