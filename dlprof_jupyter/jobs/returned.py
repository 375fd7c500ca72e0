"""What a function returned, in a form that can be sent to another process and compared."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import torch

from dlprof_jupyter.trials.sketches import gap_between, values_of

_MOST_VALUES, _DEEPEST = 1 << 20, 20

Returned = dict[tuple[str, ...], Any]
"""By their place: a text, or a shape with numbers."""


def returned(value: Any) -> Returned:
    return dict(_parts(value, ()))


def difference_of(first: Returned, other: Returned) -> tuple[float, str]:
    """The largest between numbers; infinite, with the reason, if anything else differs."""
    if not first and not other:
        return math.nan, ""
    if first.keys() != other.keys():
        return math.inf, "It returns something of another form."
    texts = [
        key for key, one in first.items() if isinstance(one, str) or isinstance(other[key], str)
    ]
    if changed := sum(not isinstance(other[key], str) or first[key] != other[key] for key in texts):
        return math.inf, f"{changed:,} of the {len(texts):,} texts that it returns differ."
    pairs = [(first[key], other[key]) for key in first.keys() - texts]
    if any(one[0] != two[0] for one, two in pairs):
        return math.inf, "It returns other shapes."
    return max((gap_between(one[1], two[1]).absolute for one, two in pairs), default=0.0), ""


def _parts(value: Any, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, pd.DataFrame):
        value = dict(value.items())
    elif isinstance(value, pd.Series | Number | np.generic):
        value = np.asarray(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.copy()) if value.dtype.kind in "fiubc" else value.tolist()

    if isinstance(value, torch.Tensor):
        dense = value.to_padded_tensor(0) if value.is_nested else value
        yield place, (tuple(dense.shape), values_of(dense, _MOST_VALUES))
    elif isinstance(value, str | bytes):
        yield place, repr(value)
    elif isinstance(value, Mapping | list | tuple) and len(place) < _DEEPEST:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _parts(item, (*place, str(key)))
