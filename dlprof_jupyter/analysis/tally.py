"""Running sums over events and library calls, which can be scaled and added together."""

from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

from dlprof_jupyter.analysis.events import (
    COMPILE,
    MODULE,
    OP,
    DeviceEvent,
    Event,
    ModuleNode,
    Signature,
    Site,
)
from dlprof_jupyter.analysis.library_calls import LibraryCall


class Sums(msgspec.Struct, gc=False):
    """Times are nanoseconds. `recorded` is the one field that is never scaled."""

    calls: float = 0
    recorded: int = 0
    own: float = 0
    total: float = 0
    device: float = 0
    error: float = 0
    """How far scaled `calls` may be off."""
    name_error: float = 0
    """Its share of that error for all calls of the same name, whose shapes may cancel out."""

    def add(self, total: float, calls: int = 1) -> None:
        self.calls += calls
        self.recorded += calls
        self.total += total

    def absorb(
        self, other: "Sums", count_weight: float = 1, time_weight: float = 1, again: bool = False
    ) -> None:
        self.calls += other.calls * count_weight
        self.recorded += 0 if again else other.recorded
        self.own += other.own * time_weight
        self.total += other.total * time_weight
        self.device += other.device * count_weight
        self.error += other.error
        self.name_error += other.name_error


class CallSite(NamedTuple):
    call: LibraryCall
    direction: str
    op: Signature | None = None
    phase: str | None = None


class KernelSite(NamedTuple):
    name: str
    op: str | None
    phase: str | None
    message_bytes: float | None


class Tally:
    def __init__(self) -> None:
        # Keyed by site, and whether these calls carry the signature's cost.
        self.ops: dict[tuple[Site, bool], Sums] = defaultdict(Sums)
        # Keyed by module, and whether this is its backward pass.
        self.modules: dict[tuple[ModuleNode, bool], Sums] = defaultdict(Sums)
        self.calls: dict[CallSite, Sums] = defaultdict(Sums)
        self.creations: dict[CallSite, Sums] = defaultdict(Sums)
        self.partitions: dict[LibraryCall, Sums] = defaultdict(Sums)
        self.kernels: dict[KernelSite, Sums] = defaultdict(Sums)
        # Wall time inside each library, and in each phase that only the events reveal.
        self.libraries: dict[str, Sums] = defaultdict(Sums)
        self.phases: dict[str, Sums] = defaultdict(Sums)

    def add_event(self, event: Event) -> None:
        signature = event.signature
        if signature.kind == COMPILE:
            return
        if event.module is not None:
            self._add_to_module(event, event.module)
        # Modules are ranges of our own, and a repeated overload is the same call: the time of
        # both is self time of the row around them.
        holder: Event | None = event
        while holder is not None and (holder.signature.kind == MODULE or not holder.counted):
            holder = holder.parent
        if holder is None:
            return
        event.site = holder.site or _site_of(holder)
        sums = self.ops[event.site, holder.owns_cost]
        sums.own += event.own
        sums.device += event.device
        if holder is event:
            sums.add(event.total, calls=not signature.resumed)

    def add_call(self, operation: str, site: CallSite, ns: float, calls: int = 1) -> None:
        if operation == "exec":
            self.calls[site].add(ns, calls)
        elif operation == "graph":
            self.partitions[site.call].add(ns, calls)
        else:
            self.creations[site].add(ns, calls if operation == "cache_miss" else 0)

    def add_kernel(self, kernel: DeviceEvent) -> None:
        op = kernel.launcher
        site = KernelSite(
            kernel.name,
            op.signature.name if op else None,
            op.phase if op else None,
            kernel.message_bytes,
        )
        self.kernels[site].add(kernel.end - kernel.start)

    def absorb(
        self, other: "Tally", count_weight: float = 1, time_weight: float = 1, again: bool = False
    ) -> None:
        """Add `other`, scaled. With `again`, its recorded calls have been counted already."""
        table: dict[Any, Sums]
        for name, table in vars(other).items():
            mine = getattr(self, name)
            for key, sums in table.items():
                mine[key].absorb(sums, count_weight, time_weight, again)

    def _add_to_module(self, event: Event, module: ModuleNode) -> None:
        backward = event.phase == "backward"
        sums = self.modules[module, backward]
        sums.own += event.own
        entered = event.parent is None or event.parent.module is not module
        if entered and not backward and not event.signature.resumed:
            sums.add(0)


def _site_of(event: Event) -> Site:
    around = event.parent.site if event.parent else None
    if around is not None and around.signature.kind != OP:
        around = around.parent
    place = (around, event.module, event.phase)
    site = event.signature.sites.get(place)
    if site is None:
        site = event.signature.sites[place] = Site(event.signature, *place)
    return site
