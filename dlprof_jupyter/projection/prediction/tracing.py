"""In the worker: what a copy of the step calls, how long its Python takes, and its page faults."""

import gc
from collections.abc import Callable, Mapping
from functools import partial

import torch

from dlprof_jupyter.analysis.traffic import TensorSpec
from dlprof_jupyter.machine.meters import faults_so_far
from dlprof_jupyter.projection.prediction.dry_run import DryRun, StepTrace, unwritten
from dlprof_jupyter.projection.replay.calls import Call
from dlprof_jupyter.torch_compat.compiling import is_compiled
from dlprof_jupyter.trials.copying import Snapshot
from dlprof_jupyter.trials.timing import sample

PAGE = 4096

_TIMED_SECONDS, _FEWEST_TIMED, _MOST_TIMED = 0.1, 2, 5
_SETTLING_STEPS, _COUNTED_STEPS = 2, 3


class Tracer:
    """A compiled model is traced as if it were not compiled."""

    def __init__(self, snapshot: Snapshot) -> None:
        step, *inputs = snapshot.restore()
        self._step, self._dry_run = partial(step, *inputs), DryRun()
        torch.compiler.set_stance("force_eager")

    def trace(self) -> StepTrace:
        trace = steady_trace(self._dry_run, self._step)
        modules = (one for one in gc.get_objects() if issubclass(type(one), torch.nn.Module))
        trace.is_compiled = any(map(is_compiled, modules))
        return trace

    def page_faults(self, allocations: Mapping[Call, tuple[int, ...]]) -> list[int]:
        """Asks the real allocator for what each call would, in order, and writes to every page."""
        counts = []
        for _ in range(_SETTLING_STEPS + _COUNTED_STEPS):
            before = faults_so_far()
            self._dry_run.run(self._step, False, partial(_allocated, allocations))
            counts.append(faults_so_far() - before)
        return counts[_SETTLING_STEPS:]


def steady_trace(dry_run: DryRun, step: Callable[[], object]) -> StepTrace:
    """The second step, when the optimizer has its state, with the shortest gaps of later ones."""
    dry_run.run(step, counts_memory=True)
    trace = dry_run.run(step, counts_memory=True)
    gaps: list[list[float]] = []

    def once_more() -> None:
        again = dry_run.run(step, counts_memory=False)
        if [one.name for one in again.calls] == [one.name for one in trace.calls]:
            gaps.append(again.gaps_ms)
        else:
            trace.varies = True

    sample(once_more, _TIMED_SECONDS, fewest=_FEWEST_TIMED, most=_MOST_TIMED)
    if gaps:
        trace.gaps_ms = [min(each) for each in zip(*gaps, strict=True)]
    trace.python_calls = dry_run.count_python_calls(step)
    return trace


def _allocated(
    allocations: Mapping[Call, tuple[int, ...]], call: Call | None, specs: list[TensorSpec]
) -> list[torch.Tensor]:
    held: list[torch.Tensor] = []
    for size in allocations.get(call, ()) if call else ():
        if size > 0:
            held.append(torch.empty(size, dtype=torch.uint8, device="cpu"))
            held[-1][::PAGE] = 0
        elif same := [n for n, block in enumerate(held) if len(block) == -size]:
            del held[same[0]]
    outputs = [_taken_from(held, spec) for spec in specs]
    if held and outputs:
        # Such as an LSTM's workspace, which fake tensors give no size.
        outputs[-1].untyped_storage()._dlprof_rest = held  # type: ignore[attr-defined]
    return outputs


def _taken_from(held: list[torch.Tensor], spec: TensorSpec) -> torch.Tensor:
    needed = spec.span_bytes
    fitting = [n for n, block in enumerate(held) if needed <= len(block) <= 1.2 * needed]
    if not fitting:
        return unwritten(spec)
    tensor = torch.empty(0, dtype=getattr(torch, spec.dtype), device="cpu")
    return tensor.set_(held.pop(fitting[0]).untyped_storage(), 0, spec.shape, spec.strides)
