"""Counts of calls, shown so that an estimate cannot be taken for a count."""

from collections.abc import Iterable
from typing import Any

from dlprof_jupyter.base.units import count, is_known

_CLOSE = 0.2


class Calls(float):
    """Sorts as the number, and knows how it is to be shown."""

    text = ""


def calls_in(rows: Iterable[Any], whole_name: bool = False) -> Calls:
    """`whole_name`: these are all the rows of one name, so that their shapes cancel out."""
    calls = recorded = error = 0.0
    for row in rows:
        seen = getattr(row, "recorded_calls", 0)
        calls, recorded = calls + row.calls, recorded + seen
        own = row.name_calls_error if whole_name else row.calls_error
        # Older profiles do not say how well they scaled.
        error += own if is_known(own) or 0 < seen < row.calls else 0
    result = Calls(calls)
    if error < 0.5:
        result.text = count(calls)
    elif not is_known(error) or error <= _CLOSE * calls:
        result.text = f"≈{count(calls)}"
    else:
        result.text = f"{count(round(max(recorded, calls - error)))}–{count(round(calls + error))}"
    return result


def shown(calls: Any) -> str:
    return calls.text if isinstance(calls, Calls) else count(calls)
