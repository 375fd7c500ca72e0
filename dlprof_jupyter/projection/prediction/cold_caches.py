"""What each call loses because its data has left the caches since it was last used."""

from collections.abc import Iterator
from typing import NamedTuple

from dlprof_jupyter.projection.prediction.dry_run import StepTrace, TracedCall
from dlprof_jupyter.projection.roofline import Ceilings


def cold_ms(
    trace: StepTrace,
    ceilings: Ceilings,
    cold_call_ms: float,
    peak_bytes: int,
) -> list[float]:
    """For each traced call. A replay reads from the level that its own tensors fit in; in the
    step, a tensor comes from the level that also fits all the traffic since its last use.
    """
    private = max(level.bytes or 0 for level in ceilings.levels[:2])
    accesses = [list(_accesses(one)) for one in trace.calls]
    last_used: dict[int, float] = {}
    freed = _FreedMemory()
    traffic, flushed, live = 0.0, 0.0, 0
    # The first time round only finds out where the previous step left things.
    for _ in range(2):
        losses = []
        for traced, touched in zip(trace.calls, accesses, strict=True):
            freed.add(live - traced.live_bytes, traffic)
            live = traced.live_bytes + sum(spec.bytes for spec in traced.made)
            own = sum(one.bytes for one in touched)
            loss = cold_call_ms * min(1.0, flushed / private) if own else 0.0
            for one in touched:
                used = freed.take(one.bytes) if one.is_new else last_used.get(one.memory)
                since = peak_bytes if used is None else traffic - used
                reach = min(own + since, max(own, peak_bytes))
                slower = 1 / ceilings.bandwidth(reach) - 1 / ceilings.bandwidth(own)
                # What is written is fetched first, and has to go back afterwards.
                loss += 1e3 * one.bytes * (2 if one.is_written else 1) * slower
            traffic += own
            flushed = own or flushed
            last_used |= {one.memory: traffic for one in touched}
            losses.append(loss)
    return losses


class _Access(NamedTuple):
    memory: int
    bytes: int
    is_written: bool = False
    is_new: bool = False


class _FreedMemory:
    """An output takes the place of what was freed last. In a forward pass that is long ago."""

    def __init__(self) -> None:
        self._blocks: list[tuple[int, float]] = []

    def add(self, size: int, traffic: float) -> None:
        if size > 0:
            self._blocks.append((size, traffic))

    def take(self, size: int) -> float | None:
        """The traffic by the time that its larger part was freed; None if that is new memory."""
        left, freed_at = size, None
        while left > 0 and self._blocks:
            block, traffic = self._blocks.pop()
            if left > size / 2 >= left - block:
                freed_at = traffic
            self.add(block - left, traffic)
            left -= block
        return freed_at


def _accesses(traced: TracedCall) -> Iterator[_Access]:
    call = traced.call
    if call is None:
        return
    sizes, written = call.traffic(traced.made)
    read = dict(zip(traced.inputs, sizes, strict=False))
    if written and traced.outputs:
        target = traced.outputs[0]
        size = max(read.pop(target, 0), written)
        yield _Access(target, size, is_written=True, is_new=target not in traced.inputs)
    yield from (_Access(memory, size) for memory, size in read.items() if size)
