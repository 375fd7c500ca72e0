"""The sampled Python lines, added up by line and by the call beneath."""

from pathlib import PureWindowsPath
from typing import Any

import pandas as pd

COMPILING, IMPORTING = "torch.compile", "import"
"""What `inside` holds for these two, whichever library does the work."""
LEAST_MS = 100
"""Less than this is a few samples, which may have fallen there by chance."""


def by_line(lines: pd.DataFrame, outer: bool = False, most: int = 200) -> list[pd.DataFrame]:
    """The rows of each line, or of each line of the recorded block, with the costliest first."""
    return grouped(lines, ["outer_file", "outer_line"] if outer else ["file", "line"], most)


def grouped(lines: pd.DataFrame, keys: list[str], most: int) -> list[pd.DataFrame]:
    numbers = lines.groupby(keys, dropna=False, sort=False).ngroup()
    costliest = lines["total_ms"].groupby(numbers).sum().nlargest(most)
    return [lines[numbers == number] for number in costliest.index]


def with_causes(lines: pd.DataFrame) -> pd.DataFrame:
    """Between its passes, a line that runs a whole job does unrelated things: `cause` has which."""
    numbers = lines.groupby(["file", "line"], dropna=False, sort=False).ngroup()
    runs_a_job = numbers.isin(numbers[lines["phase"] == "forward"])
    return lines.assign(cause=lines["inside"].where(runs_a_job & (lines["phase"] == "other")))


def most_of(rows: pd.DataFrame, column: str) -> str | None:
    """The value with the most time."""
    totals = rows.groupby(column, dropna=False)["total_ms"].sum()
    value = totals.idxmax() if totals.notna().any() else None
    return value if isinstance(value, str) else None


def place_of(file: Any, line: Any) -> str:
    """As in `train.py:12`."""
    if not isinstance(file, str) or pd.isna(line):
        return "(library code)"
    # This kind of path knows both separators.
    return f"{PureWindowsPath(file).name}:{line}"
