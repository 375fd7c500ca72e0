"""A time for each distinct call of a trace: replayed, modelled, or failing both its roofline."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import msgspec

from dlprof_jupyter.analysis.traffic import TensorSpec
from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.projection.prediction.dry_run import StepTrace, kernel_calls
from dlprof_jupyter.projection.prediction.interpolation import (
    Modelled,
    Replayed,
    ReplayInterpolator,
)
from dlprof_jupyter.projection.replay.calls import Call, Replay
from dlprof_jupyter.projection.replay.replayer import OUT_OF_TIME, Replayer
from dlprof_jupyter.projection.replay.stopwatch import time_call
from dlprof_jupyter.projection.roofline import Ceilings

_SHARE_TIMED_AGAIN, _ALIKE = 0.9, 1.05


class Kernel(NamedTuple):
    ms: float
    basis: str
    allocations: tuple[int, ...]
    spread_ms: float = 0
    """Between replays at different moments."""


def kernel_times(
    trace: StepTrace, replayer: Replayer, threads: int, ceilings: Ceilings
) -> dict[Call, Kernel]:
    known = replayer.known(time_call, threads)
    models, calls = ReplayInterpolator(known), dict.fromkeys(kernel_calls(trace))
    made = {one.call: one.made for one in trace.calls}
    modelled = {call: models.estimate(call) for call in calls if call not in known}
    unmodelled = (call for call in calls if not modelled.get(call))
    replays = replayer.measure(time_call, unmodelled, threads, "Timing operators")
    if any(result is OUT_OF_TIME for result in replays.values()):
        raise TrialError(
            f"The budget of {replayer.deadline.seconds:g} s ran out while timing operators. "
            "What was measured is kept: predict again, or raise budget."
        )
    kernels = {}
    for call in calls:
        if isinstance(replay := replays.get(call), Replay):
            kernels[call] = Kernel(replay.typical_ms, "replayed", replay.allocations)
        elif model := modelled.get(call) or _from_a_part(
            call, made[call], models, replayer, threads
        ):
            blocks = _rescaled(model.nearest, [*call.tensors(), *made[call]])
            kernels[call] = Kernel(model.typical_ms, "modelled", blocks)
        else:
            floor = ceilings.floor(math.nan, call.traffic(made[call]).total, None)
            kernels[call] = Kernel(floor.ms, "roofline", tuple(one.bytes for one in made[call]))
    return kernels | _timed_again(trace, kernels, replayer, threads)


def _timed_again(
    trace: StepTrace, kernels: dict[Call, Kernel], replayer: Replayer, threads: int
) -> dict[Call, Kernel]:
    """A replay takes milliseconds, and a machine's speed drifts over seconds."""
    counts = Counter(kernel_calls(trace))
    costliest = sorted(counts, key=lambda call: -counts[call] * kernels[call].ms)
    before = [0, *accumulate(counts[call] * kernels[call].ms for call in costliest)]
    times = {
        call: [kernels[call].ms]
        for call, ms in zip(costliest, before, strict=False)
        if ms < _SHARE_TIMED_AGAIN * before[-1] and kernels[call].basis == "replayed"
    }
    for turn in (1, 2):
        unsettled = [call for call, ms in times.items() if not ms[1:] or max(ms) > _ALIKE * min(ms)]
        for call, replay in replayer.measure(time_call, unsettled, threads, "Timing", turn).items():
            if isinstance(replay, Replay):
                times[call].append(replay.typical_ms)
    return {
        call: kernels[call]._replace(ms=statistics.median(ms), spread_ms=statistics.pstdev(ms))
        for call, ms in times.items()
    }


def _from_a_part(
    call: Call,
    made: Sequence[TensorSpec],
    models: ReplayInterpolator,
    replayer: Replayer,
    threads: int,
) -> Modelled | None:
    """For a call too large to replay: the same call on a part of its batch."""
    model = models.estimate(call, at_any_distance=True)
    if model and _grows_in_proportion(model, [*call.tensors(), *made]):
        return model
    batch = max(call.tensors(), key=lambda spec: spec.bytes, default=TensorSpec((), ())).shape[:1]
    for divisor in (n for n in (4, 16, 64, 256, 1024) if batch and batch[0] >= n):
        size = batch[0] // divisor
        arguments = tuple(
            msgspec.structs.replace(one, shape=(size, *one.shape[1:]))
            if isinstance(one, TensorSpec) and one.shape[:1] == batch
            else one
            for one in call.arguments
        )
        part, scale = Call(call.name, call.overload, arguments), batch[0] / size
        if isinstance(
            replay := replayer.measure(time_call, [part], threads, "Timing")[part], Replay
        ):
            return Modelled(replay.typical_ms * scale, Replayed(part, replay), scale)
    return None


def _grows_in_proportion(model: Modelled, tensors: list[TensorSpec]) -> bool:
    before = (*model.nearest.call.tensors(), *model.nearest.replay.outputs)
    pairs = zip(before, tensors, strict=False)
    return all(new.bytes <= 1.01 * max(1, model.scale) * old.bytes for old, new in pairs)


def _rescaled(nearest: Replayed, tensors: list[TensorSpec]) -> tuple[int, ...]:
    """Each block grows as the input or output does that is closest to it in size."""
    before = (*nearest.call.tensors(), *nearest.replay.outputs)
    sizes = [(old.bytes, new.bytes) for old, new in zip(before, tensors, strict=False) if old.bytes]

    def rescaled(block: int) -> int:
        old, new = min(sizes, key=lambda pair: abs(math.log(pair[0] / block)), default=(1, 1))
        return block * new // old

    return tuple(rescaled(n) if n > 0 else -rescaled(-n) for n in nearest.replay.allocations)
