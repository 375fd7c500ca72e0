"""Which thread counts are accepted."""

import operator
import os
from typing import Any

from dlprof_jupyter.base.errors import ArgumentError

# OpenMP ends the process when it cannot create a thread, so a typing slip must not get there.
MOST_THREADS = max(1024, 2 * (os.cpu_count() or 1))


def checked_count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    try:
        count = 0 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        count = 0
    if not 1 <= count <= MOST_THREADS:
        raise ArgumentError(
            f"{name} must be a whole number from 1 to {MOST_THREADS}, not {value!r}."
        )
    return count
