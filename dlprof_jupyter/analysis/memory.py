"""The peak of tensor memory, and who held it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from dlprof_jupyter.analysis.breakdowns import NS_PER_MS
from dlprof_jupyter.analysis.events import CallTree, Event
from dlprof_jupyter.profiles.tables import from_rows

_MOST_POINTS = 4000
_NOTABLE_SHARE = 0.01


class Allocation(NamedTuple):
    """A block being allocated (positive size) or freed (negative)."""

    time: int
    thread: Hashable
    device: str
    address: int
    size: int
    total: int | None = None
    """What all threads hold afterwards, from any origin, if that is known."""


class _Owner(NamedTuple):
    op: str | None
    module: str | None
    phase: str


_OTHER_THREADS = _Owner("(other threads)", None, "other")


class _DeviceMemory:
    def __init__(self) -> None:
        self.blocks: dict[int, tuple[_Owner, int]] = {}
        self.held: Counter[_Owner] = Counter()
        self.change_since_peak: Counter[_Owner] = Counter()
        self.allocated: Counter[_Owner] = Counter()
        self.allocations: Counter[_Owner] = Counter()
        self.level = self.peak = 0
        self.total: int | None = None
        self.curve: list[tuple[int, int]] = []

    def change(self, owner: _Owner, size: int, time: int) -> None:
        self.level += size
        self.held[owner] += size
        self.change_since_peak[owner] += size
        if self.level > self.peak:
            self.peak = self.level
            self.change_since_peak.clear()
        self.curve.append((time, self.level))
        if len(self.curve) >= _MOST_POINTS:
            self.curve = _thinned(self.curve)


class MemoryTracker:
    """Follows blocks allocated while recording; what existed before is not part of the peak."""

    def __init__(self) -> None:
        self._devices: dict[str, _DeviceMemory] = defaultdict(_DeviceMemory)

    def add(self, allocations: Iterable[Allocation], tree: CallTree, origin: int) -> None:
        in_order = sorted(allocations, key=lambda one: one.time)
        for time, thread, name, address, size, total in in_order:
            device = self._devices[name]
            block = device.blocks.pop(address, None)
            if total is not None:
                others = 0 if device.total is None else total - device.total - size
                device.total = total
                if block and size > 0:
                    # Another thread freed it, and that has been taken off already.
                    device.change(block[0], -block[1], time - origin)
                    others += block[1]
                    block = None
                elif size < 0 and not block and device.held[_OTHER_THREADS] >= -size:
                    block = _OTHER_THREADS, -size
                if others:
                    device.allocated[_OTHER_THREADS] += max(0, others)
                    device.change(_OTHER_THREADS, others, time - origin)
            if block:
                device.change(block[0], -block[1], time - origin)
            if size > 0:
                owner = _owner(tree.around(thread, time))
                device.blocks[address] = owner, size
                device.allocated[owner] += size
                device.allocations[owner] += 1
                device.change(owner, size, time - origin)

    def results(self, rank: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """Fields for `Stats`, and the tables, for the device with the highest peak."""
        if not any(device.allocated for device in self._devices.values()):
            return {}, {}
        name, device = max(self._devices.items(), key=lambda item: item[1].peak)
        rows: list[dict[str, Any]] = [
            {
                **owner._asdict(),
                "at_peak_bytes": max(0, device.held[owner] - device.change_since_peak[owner]),
                "allocated_bytes": size,
                "allocations": device.allocations[owner],
                "rank": rank,
            }
            for owner, size in device.allocated.items()
        ]
        rows.sort(key=lambda row: (-row["at_peak_bytes"], -row["allocated_bytes"]))
        curve = [{"time_ms": t / NS_PER_MS, "bytes": n, "rank": rank} for t, n in device.curve]
        return (
            {
                "peak_bytes": device.peak,
                "peak_device": name,
                "peak_sampled": device.allocated[_OTHER_THREADS] > _NOTABLE_SHARE * device.peak,
            },
            {"memory": from_rows("memory", rows), "memory_curve": from_rows("memory_curve", curve)},
        )


def _owner(innermost: Event | None) -> _Owner:
    """The outermost ATen operator: the innermost is nearly always `aten::empty`."""
    if innermost is None:
        return _Owner(None, None, "other")
    op = None
    event: Event | None = innermost
    while event is not None:
        if event.signature.name.startswith("aten::"):
            op = event.signature.name
        event = event.parent
    module = innermost.module
    return _Owner(op, module.path if module else None, innermost.phase or "other")


def _thinned(curve: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The lowest and highest point of each stretch of time, so that the peak survives."""
    first, width = curve[0][0], (curve[-1][0] - curve[0][0]) // (_MOST_POINTS // 4) + 1
    stretches = defaultdict(list)
    for point in curve:
        stretches[(point[0] - first) // width].append(point)
    return sorted(
        {pick(points, key=lambda p: p[1]) for points in stretches.values() for pick in (min, max)}
    )
