"""A profile's tables as CSV files."""

import csv
import re
from pathlib import Path
from typing import Any

from dlprof_jupyter.profiles.profile import ProfileData, tables_of
from dlprof_jupyter.profiles.writing import write_files

_ORDER = (
    "ops",
    "primitives",
    "kernels",
    "phases",
    "modules",
    "steps",
    "memory",
    "partitions",
    "lines",
)
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")


def write_csv(profile: ProfileData, path: Path) -> list[Path]:
    """The main table goes to `path`, and each other one beside it as `NAME-table.csv`."""
    tables = tables_of(profile)
    names = [name for name in _ORDER if len(tables[name])]
    main = next((name for name in names if name in _ORDER[:3]), "ops")
    targets = {name: path.with_name(f"{path.stem}-{name}.csv") for name in names if name != main}
    if path.is_dir():
        targets = {name: path / f"{name}.csv" for name in names}
    else:
        targets = {main: path, **targets}
    contents = {}
    for name, target in targets.items():
        table = tables[name].copy()
        for column in table.columns[table.dtypes.map(lambda dtype: dtype.kind == "O")]:
            table[column] = table[column].astype(object).map(_as_text)
        # Quoting all text keeps it in one cell whichever separator a spreadsheet assumes.
        text = table.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        contents[target] = text.encode()
    write_files(contents, unnamed=[target for target in contents if target != path])
    return list(targets.values())


def _as_text(value: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running a name as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
