"""Which tensors the operators of the first forward pass read. Fusion starts from this."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import pandas as pd

from dlprof_jupyter.analysis.events import MODULE, OP, Event, Site
from dlprof_jupyter.profiles.tables import from_rows

_MOST_EVENTS = 12_000


class TensorUse(NamedTuple):
    """Tensors by an identity that is never reused, as torch's profiler holds on to each."""

    inputs: list[Any]
    """For each argument: an identity, a list of them, or None."""
    inner: list[int]
    """What the operators inside it read."""


UsesOf = Callable[[list[Event]], Iterator[tuple[Event, TensorUse]]]


class Dataflow:
    def __init__(self) -> None:
        self._pieces: list[list[tuple[Site, TensorUse]]] = []
        """A long pass spans several profiler sessions, and identities hold within one."""
        self._may_go_on = False

    def add(self, events: list[Event], uses_of: UsesOf) -> None:
        """Takes the first pass that holds a module call, or else the first events of any kind."""
        has_modules = any(site.module for piece in self._pieces for site, _ in piece)
        if has_modules and not self._may_go_on:
            return
        first = next((event for event in events if event.signature.kind == MODULE), None)
        if has_modules and not (first and first.signature.resumed):
            self._may_go_on = False
            return
        if self._pieces and first is None:
            return
        operators, has_ended = _first_pass(events)
        if operators:
            piece = [(event.site, use) for event, use in uses_of(operators) if event.site]
            self._pieces = [*self._pieces, piece] if has_modules else [piece]
        self._may_go_on = not has_ended and sum(map(len, self._pieces)) < _MOST_EVENTS

    def table(self, numbers: Mapping[Site, int]) -> pd.DataFrame:
        small: dict[tuple[int, int], int] = {}

        def renumbered(value: Any, piece: int) -> Any:
            if isinstance(value, list):
                return [renumbered(item, piece) for item in value]
            return None if value is None else small.setdefault((piece, value), len(small))

        def text(value: Any, piece: int) -> str:
            return msgspec.json.encode(renumbered(value, piece)).decode()

        rows = (
            {
                "site": numbers[site],
                "inputs": text(use.inputs, piece),
                "inner": text(use.inner, piece),
                "piece": piece,
            }
            for piece, uses in enumerate(self._pieces)
            for site, use in uses
            if site in numbers
        )
        return from_rows("dataflow", rows)


def _first_pass(events: list[Event]) -> tuple[list[Event], bool]:
    """Its outermost operators, and whether its end was seen."""
    first = next((n for n, event in enumerate(events) if event.signature.kind == MODULE), 0)
    models = set()
    operators: list[Event] = []
    for event in events[first : first + _MOST_EVENTS]:
        signature = event.signature
        if event.thread != events[first].thread:
            continue
        if signature.module is not None and signature.module.parent is None:
            if signature.module in models and not signature.resumed:
                return operators, True
            models.add(signature.module)
        if event.phase in ("backward", "optimizer"):
            return operators, True
        if signature.kind == OP and event.top is None and event.phase != "data":
            operators.append(event)
    return operators, len(events) > first + _MOST_EVENTS
