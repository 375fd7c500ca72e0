"""What each call loses because its data has left the caches since it was last used."""

from collections.abc import Iterator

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
    traffic, flushed = 0.0, 0.0
    # The first time round only finds out where the previous step left things.
    for _ in range(2):
        losses = []
        for touched in accesses:
            own = sum(size for _, size, _ in touched)
            loss = cold_call_ms * min(1.0, flushed / private) if own else 0.0
            for memory, size, is_new in touched:
                # A new output takes the place of something that was freed, mostly not long ago.
                since = own if is_new else traffic - last_used.get(memory, -peak_bytes)
                reach = min(own + since, max(own, peak_bytes))
                slower = 1 / ceilings.bandwidth(reach) - 1 / ceilings.bandwidth(own)
                loss += 1e3 * size * slower
            traffic += own
            flushed = own or flushed
            last_used |= {memory: traffic for memory, _, _ in touched}
            losses.append(loss)
    return losses


def _accesses(traced: TracedCall) -> Iterator[tuple[int, int, bool]]:
    """Memory number, bytes, and whether the memory is new."""
    call = traced.call
    if call is None:
        return
    sizes, written = call.traffic(traced.made)
    read = dict(zip(traced.inputs, sizes, strict=False))
    if written and traced.outputs:
        target = traced.outputs[0]
        if target in traced.inputs:
            read[target] = max(read.get(target, 0), written)
        else:
            yield target, written, True
    yield from ((memory, size, False) for memory, size in read.items() if size)
