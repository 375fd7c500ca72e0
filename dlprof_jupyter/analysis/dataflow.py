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
        self._uses: list[tuple[Site, TensorUse]] = []

    def add(self, events: list[Event], uses_of: UsesOf) -> None:
        """Takes the first events that hold a module call, or else the first of any kind."""
        has_modules = any(site.module for site, _ in self._uses)
        if self._uses and (has_modules or not any(event.module for event in events)):
            return
        operators = list(_first_pass(events))
        if operators:
            self._uses = [(event.site, use) for event, use in uses_of(operators) if event.site]

    def table(self, numbers: Mapping[Site, int]) -> pd.DataFrame:
        small: dict[int, int] = {}

        def renumbered(value: Any) -> Any:
            if isinstance(value, list):
                return [renumbered(item) for item in value]
            return None if value is None else small.setdefault(value, len(small))

        def text(value: Any) -> str:
            return msgspec.json.encode(renumbered(value)).decode()

        rows = (
            {"site": numbers[site], "inputs": text(use.inputs), "inner": text(use.inner)}
            for site, use in self._uses
            if site in numbers
        )
        return from_rows("dataflow", rows)


def _first_pass(events: list[Event]) -> Iterator[Event]:
    first = next((n for n, event in enumerate(events) if event.signature.kind == MODULE), 0)
    models = set()
    for event in events[first : first + _MOST_EVENTS]:
        signature = event.signature
        if event.thread != events[first].thread:
            continue
        if signature.module is not None and signature.module.parent is None:
            if signature.module in models and not signature.resumed:
                return
            models.add(signature.module)
        if event.phase in ("backward", "optimizer"):
            return
        if signature.kind == OP and event.top is None and event.phase != "data":
            yield event
