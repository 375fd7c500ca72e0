"""Charges each look at the stack to the user's innermost line, and names the call beneath it."""

import re
import sys
from collections import defaultdict
from itertools import groupby
from typing import Any, NamedTuple

import pandas as pd

from dlprof_jupyter.analysis.breakdowns import NS_PER_MS
from dlprof_jupyter.analysis.lines import COMPILING, IMPORTING
from dlprof_jupyter.capture.stacks import Place, Stack, file_name, storable, without_profiler
from dlprof_jupyter.profiles.tables import from_rows

_MOST_REMEMBERED = 5000
# Frames that only pass a call on: decorators, comprehensions, and torch's call of a module.
_PLUMBING = re.compile(r"<|^Module\._(wrapped_)?call_impl$")


class _Charge(NamedTuple):
    own: Place | None
    outer: Place | None
    call: str | None
    inside: str | None


class LineTimes:
    def __init__(self) -> None:
        self._charges: dict[Stack, _Charge] = {}
        self._totals: dict[tuple[_Charge, str], list[int]] = defaultdict(lambda: [0, 0])

    def add(self, stack: Stack, phase: str, ns: int) -> None:
        if (charge := self._charges.get(stack)) is None:
            if len(self._charges) >= _MOST_REMEMBERED:
                self._charges.clear()
            charge = self._charges[stack] = _charge(without_profiler(stack))
        if phase == COMPILING:
            charge, phase = charge._replace(inside=COMPILING), "other"
        totals = self._totals[charge, phase]
        totals[0] += 1
        totals[1] += ns

    def table(self) -> pd.DataFrame:
        rows: dict[tuple[Any, ...], dict[str, Any]] = {}
        for ((own, outer, call, inside), phase), (samples, ns) in self._totals.items():
            identity = {
                **_described(own, ""),
                "function": own and storable(own.function),
                "phase": phase,
                "call": call,
                "inside": inside,
                **_described(outer, "outer_"),
            }
            row = rows.setdefault(
                tuple(identity.values()), {**identity, "samples": 0, "total_ms": 0}
            )
            row["samples"] += samples
            row["total_ms"] += ns / NS_PER_MS
        return from_rows("lines", sorted(rows.values(), key=lambda row: -row["total_ms"]))


def _described(place: Place | None, prefix: str) -> dict[str, Any]:
    values = (file_name(place.file), place.line, place.code or None) if place else (None,) * 3
    return dict(zip((f"{prefix}file", f"{prefix}line", f"{prefix}code"), values, strict=True))


def _charge(stack: Stack) -> _Charge:
    depths = [depth for depth, place in enumerate(stack) if place.is_own]
    if not depths:
        return _Charge(None, None, *_calls(stack))
    return _Charge(stack[depths[0]], stack[depths[-1]], *_calls(stack[: depths[0]]))


def _calls(beneath: Stack) -> tuple[str | None, str | None]:
    """The function that the line called, and the last library that this went into."""
    places = [place for place in reversed(beneath) if not _PLUMBING.search(place.function)]
    if not places:
        return None, None
    if any(place.function == "_find_and_load" for place in places):
        return (IMPORTING if places[0].package == "importlib" else _name(places[0])), IMPORTING
    installed = [place for place in places if place.package not in sys.stdlib_module_names]
    visits = [list(visit) for _, visit in groupby(installed, lambda place: place.package)]
    if not visits:
        return _name(places[0]), None
    # Within the library that was called, only its innermost function says anything new.
    last = visits[-1][-1 if visits[-1][0] is places[0] else 0]
    return _name(places[0]), None if last is places[0] else _name(last)


def _name(place: Place) -> str:
    return storable(f"{place.package}.{place.function}")
