"""In a worker: times one of the job's batches at other sizes."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.capture.batch_sizes import BatchReader
from dlprof_jupyter.jobs.kept_calls import Round
from dlprof_jupyter.optimization.outcomes import BatchSizes
from dlprof_jupyter.torch_compat.trees import tensors_in

_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_FEWEST_PASSES, _MOST_PASSES = 2, 9


def time_batch_sizes(calls: Round, seconds: float) -> BatchSizes | None:
    """None for training, where the size changes the result, and for a batch with no clear axis."""
    if any(call.gradients or any(call.training) for call in calls):
        return None
    first, now = BatchReader(calls[0].module).read(*calls[0].arguments.fresh())
    if first is None or not now or len(first) != now:
        return None
    deadline, runs, pass_seconds = Deadline(seconds), {}, 0.0
    for size in sorted({*_SIZES, now}):
        runs[size] = partial(_run, calls, now, size)
        try:
            took = _timed(runs[size])
        except Exception:
            del runs[size]
            continue
        pass_seconds += took
        # The next size takes about twice as long.
        if size >= now and 2 * took + _FEWEST_PASSES * (pass_seconds + 2 * took) > deadline.left:
            break
    if now not in runs or len(runs) < 2:
        return None
    passes: list[dict[int, float]] = []
    while len(passes) < _FEWEST_PASSES or (
        len(passes) < _MOST_PASSES and deadline.left > pass_seconds
    ):
        passes.append({size: size / _timed(run) for size, run in runs.items()})
    return BatchSizes(now, {size: statistics.median(one[size] for one in passes) for size in runs})


def _run(calls: Round, now: int, size: int) -> None:
    def resized(tensor: Tensor) -> Tensor:
        return tensor[torch.arange(size) % now] if tensor.dim() and len(tensor) == now else tensor

    for call in calls:
        call.set_modes()
        outputs = tensors_in(call.make_again(1, resized))
        if not any(one.dim() and len(one) == size for one in outputs):
            raise ValueError("the first axis is not the batch")


def _timed(run: Callable[[], None]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started
