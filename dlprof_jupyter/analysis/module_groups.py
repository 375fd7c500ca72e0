"""Repeated layers as one group, and the time of each model."""

import re
from typing import NamedTuple

import pandas as pd

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


class ModuleGroup(NamedTuple):
    pattern: str
    """As in `model.layers.*.mlp`. An index that all members share stays."""
    type: str
    members: pd.DataFrame


def costliest_groups(modules: pd.DataFrame, most: int) -> list[ModuleGroup]:
    """By own time. Modules of one type whose paths differ only in their indices are a group."""
    modules = modules[modules["path"].notna()]
    keys = [modules["path"].map(lambda path: _INDEX.sub("*", path)), modules["type"]]
    numbers = modules.groupby(keys, dropna=False, sort=False).ngroup()
    own_ms = modules["self_forward_ms"] + modules["self_backward_ms"]
    costliest = own_ms.groupby(numbers).sum().nlargest(most)
    groups = (modules[numbers == number] for number in costliest.index)
    return [ModuleGroup(_pattern(one["path"].tolist()), one["type"].iloc[0], one) for one in groups]


def models_of(modules: pd.DataFrame) -> pd.DataFrame:
    """Outermost modules with `ms`, the costliest first. A loss is not a model."""
    is_loss = modules["type"].astype(str).str.endswith("Loss")
    roots = modules[modules["parent"].isna() & ~is_loss]
    roots = roots.assign(ms=roots["forward_ms"] + roots["backward_ms"])
    return roots.sort_values("ms", ascending=False, kind="stable")


def _pattern(paths: list[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=True)
    return ".".join(names[0] if len(set(names)) == 1 else "*" for names in levels)
