"""What each rank does for `scale`: it puts the copy of the model under DDP, and times the step."""

import math
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.machine.meters import peak_bytes
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.torch_compat.trees import tree_leaves
from dlprof_jupyter.trials.copying import Snapshot
from dlprof_jupyter.trials.timing import sample, typical

Step = Callable[[], object]

_BLOCKS, _WARM_UP_STEPS, _PROFILED_STEPS = 5, 2, 3


@dataclass
class Measured:
    blocks: list[float]
    """Milliseconds per step, in each block of steps."""
    batch: int | None
    update_share: float
    peak_bytes: int
    gradient_bytes: int
    shared_batch_ms: float = math.nan
    """A step when the ranks divide one batch among them."""
    profile: ProfileData | None = None


def measure(snapshot: Snapshot, threads: int, seconds: float, batch: int | None) -> Measured:
    step, model, resize = restored(snapshot, threads)
    ranks = distributed.get_world_size()
    seen_batch, has_unused = inspect_step(step, model)
    if ranks > 1:
        put_under_ddp(model, has_unused)
    batch = batch or seen_batch
    with _UpdateTimer() as updates:
        blocks = timed_blocks(step, seconds, updates.reset)
    measured = Measured(
        blocks,
        batch,
        updates.share,
        peak_bytes(),
        sum(one.nbytes for one in model.parameters() if one.requires_grad),
    )
    if ranks > 1:
        measured.profile = profile_of(step, _PROFILED_STEPS)
    if resize is not None and batch and ranks > 1 and batch % ranks == 0:
        resize(batch // ranks)
        measured.shared_batch_ms = typical(timed_blocks(step, seconds / 2))[0]
    return measured


def restored(snapshot: Snapshot, threads: int) -> tuple[Any, ...]:
    objects = snapshot.restore()
    torch.set_num_threads(threads)
    # A step that draws its data should draw other data on each rank.
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(distributed.get_rank())
    return objects


def inspect_step(step: Step, model: nn.Module) -> tuple[int | None, bool]:
    """Runs one step. Gives the batch size, and whether a parameter got no gradient."""
    inputs: list[Any] = []
    reached: set[int] = set()
    trainable = [one for one in model.parameters() if one.requires_grad]
    with ExitStack() as stack:
        hook = model.register_forward_pre_hook(
            lambda _, *given: inputs.append(given), with_kwargs=True
        )
        stack.callback(hook.remove)
        for parameter in trainable:
            hook = parameter.register_post_accumulate_grad_hook(lambda one: reached.add(id(one)))
            stack.callback(hook.remove)
        step()
    if not inputs:
        raise TrialError("the step never calls the model, so DDP cannot follow it.")
    if not reached:
        raise TrialError("the step computes no gradient of the model; scale needs a training step.")
    tensors = [one for one in tree_leaves(inputs[0]) if torch.is_tensor(one) and one.dim()]
    return len(tensors[0]) * len(inputs) if tensors else None, len(reached) < len(trainable)


def put_under_ddp(model: nn.Module, has_unused: bool) -> None:
    """The step holds the plain model, so the model's own forward has to lead through DDP."""
    model.forward = DistributedDataParallel(
        _Forward(model), find_unused_parameters=has_unused
    ).__call__


def timed_blocks(step: Step, seconds: float, on_warm: Step = lambda: None) -> list[float]:
    """Every rank must run the same number of steps, so they agree on it first."""
    first = min(block_of(step, 1) for _ in range(_WARM_UP_STEPS))
    steps = max(1, round(1e3 * seconds / (_BLOCKS + 1) / first))
    if steps > 1:
        steps = max(1, round(1e3 * seconds / (_BLOCKS + 1) / block_of(step, steps)))
    on_warm()
    return [block_of(step, steps) for _ in range(_BLOCKS)]


def block_of(step: Step, steps: int) -> float:
    """Milliseconds per step on the slowest rank, which every rank is told."""
    distributed.barrier()
    elapsed = torch.tensor(statistics.fmean(sample(step, fewest=steps)), dtype=torch.float64)
    distributed.all_reduce(elapsed, distributed.ReduceOp.MAX)
    return elapsed.item()


def profile_of(step: Step, steps: int) -> ProfileData:
    # Recording imports Dynamo, which ranks that are only timed can do without.
    from dlprof_jupyter.capture.recording import Recording

    with Recording("dl.scale", full=True, memory=False, deliver=lambda data: data) as recording:
        for _ in range(steps):
            step()
            recording.step()
    return recording.profile


class _Forward(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self._forward = model, model.forward

    def forward(self, *arguments: Any, **named: Any) -> Any:
        return self._forward(*arguments, **named)


class _UpdateTimer:
    """The share of the time that optimizers take, which no batch size changes."""

    def __enter__(self) -> "_UpdateTimer":
        self.reset()
        self._hooks = [
            register_optimizer_step_pre_hook(lambda *_: self._add(-time.perf_counter())),
            register_optimizer_step_post_hook(lambda *_: self._add(time.perf_counter())),
        ]
        return self

    def __exit__(self, *_: object) -> None:
        self.share = min(1.0, self._seconds / (time.perf_counter() - self._started))
        for hook in self._hooks:
            hook.remove()

    def reset(self) -> None:
        self._seconds, self._started = 0.0, time.perf_counter()

    def _add(self, seconds: float) -> None:
        self._seconds += seconds
