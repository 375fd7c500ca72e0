"""Shows a call of an engine as an operator, with the engine's own operators beneath it.

Their shares come from the engine's profiler, on one of the calls, run again while recording pauses.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dlprof_jupyter.analysis.events import Event, Signature
from dlprof_jupyter.torch_compat.profiler_ranges import close_range, open_range

Times = Callable[[], dict[str, float]]
"""Gives the time of each kind of operator, in any unit."""

_LEAST_SHARE = 0.002
_listeners: list["EngineCalls"] = []


@contextmanager
def engine_call(name: str, times: Times) -> Iterator[None]:
    """`name` is like `openvino::forward`, and tells the programs of one process apart."""
    for listener in _listeners:
        listener.noted[name] = times
    handle = open_range(name)
    try:
        yield
    finally:
        close_range(handle)


class EngineCalls:
    def __init__(self) -> None:
        self.noted: dict[str, Times] = {}
        self._shares: dict[str, list[tuple[Signature, float]]] = {}

    def start(self) -> None:
        _listeners[:] = [self]

    def stop(self) -> None:
        _listeners.clear()

    def operators_beneath(self, events: list[Event]) -> list[Event]:
        """Each kind is one event, since only their sums are known."""
        noted, self.noted = self.noted, {}
        for name in noted.keys() - self._shares.keys():
            times, engine = noted[name](), name.partition("::")[0]
            shares = {kind: time / sum(times.values()) for kind, time in times.items() if time}
            self._shares[name] = [
                (Signature(f"{engine}::{kind}"), share)
                for kind, share in shares.items()
                if share >= _LEAST_SHARE
            ]
        made = []
        for event in events if noted else ():
            start = event.start + 1
            for signature, share in self._shares.get(event.signature.name, ()):
                end = start + int(share * (event.end - event.start - 2))
                made.append(Event(signature, event.thread, start, end))
                start = end
        return made
