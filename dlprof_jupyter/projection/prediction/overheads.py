"""What a step costs beyond its kernels, calibrated on small programs of our own."""

import math
import mmap
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from scipy.optimize import lsq_linear
from torch import nn

from dlprof_jupyter.machine.caches import read_caches
from dlprof_jupyter.machine.meters import faults_so_far
from dlprof_jupyter.projection.prediction.dry_run import DryRun, StepTrace, kernel_calls
from dlprof_jupyter.projection.prediction.tracing import PAGE, steady_trace
from dlprof_jupyter.projection.replay.stopwatch import time_call
from dlprof_jupyter.trials.timing import sample

# A longer gap is the user's own work, which tracing does not slow.
_GLUE_MS = 0.1
_ROUNDS = 4
# More than the caches hold, as the pages of a real step are.
_FAULTED_BYTES = 128 << 20
_PRIVATE: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}


class EagerOverheads(Struct, frozen=True):
    weights: tuple[float, ...]
    """Milliseconds for each Python call, each forward operator and each backward one."""
    cold_call_ms: float
    """What a call costs extra when the one before it has emptied the core's caches."""

    def python_ms(self, trace: StepTrace) -> float:
        own_work = sum(max(0.0, gap - _GLUE_MS) for gap in trace.gaps_ms)
        return own_work + max(0.0, float(np.dot(self.weights, _counts(trace))))

    def gross_ms(self, trace: StepTrace) -> float:
        """The size of the terms, which may cancel while their errors do not."""
        return max(self.python_ms(trace), *map(float, np.abs(self.weights) * _counts(trace)))


def _counts(trace: StepTrace) -> list[int]:
    backward = sum(one.in_backward for one in trace.calls)
    return [trace.python_calls, len(trace.calls) - backward, backward]


def calibrate(_: str) -> EagerOverheads:
    """Fits real time = kernels + weighted counts, over programs that stress different paths."""
    traces = [steady_trace(DryRun(), build()) for build in _PROGRAMS]
    steps = [build() for build in _PROGRAMS]
    real_ms = np.full(len(steps), math.inf)
    kernel_ms = {call: math.inf for trace in traces for call in kernel_calls(trace)}
    # The least of several rounds, so that both sides are taken when the machine is quiet.
    for _round in range(_ROUNDS):
        for place, (trace, step) in enumerate(zip(traces, steps, strict=True)):
            real_ms[place] = min(real_ms[place], statistics.median(sample(step, 0.03, fewest=5)))
            for call in set(kernel_calls(trace)):
                kernel_ms[call] = min(kernel_ms[call], getattr(time_call(call), "typical_ms", 0))
    rests = real_ms - [sum(map(kernel_ms.__getitem__, kernel_calls(trace))) for trace in traces]
    counts = np.array([_counts(trace) for trace in traces])
    # A replay goes through slower bindings than a real call, so a call may weigh less than nothing.
    lowest = [0, -np.inf, -np.inf]
    weights = lsq_linear(counts / real_ms[:, None], rests / real_ms, (lowest, np.inf)).x
    return EagerOverheads(tuple(map(float, weights)), _cold_call_ms())


def measure_fault_ms(_: str) -> float:
    """Writing a page for the first time and handing it back, over writing it again."""

    def costs() -> tuple[float, int]:
        faults, started = faults_so_far(), time.perf_counter()
        block = mmap.mmap(-1, _FAULTED_BYTES, **_PRIVATE)
        tensor = torch.frombuffer(block, dtype=torch.float32)
        tensor.fill_(1)
        faulted = time.perf_counter()
        tensor.fill_(2)
        rewritten = time.perf_counter()
        del tensor
        block.close()
        extra = time.perf_counter() - started - 2 * (rewritten - faulted)
        return extra, max(1, min(faults_so_far() - faults, _FAULTED_BYTES // PAGE))

    return max(
        0.0, 1e3 * statistics.median(s / faults for s, faults in (costs() for _ in range(5)))
    )


def _cold_call_ms() -> float:
    private = max(cache.bytes for cache in read_caches() if cache.private or cache.name == "L2")
    sweep = torch.ones(private * torch.get_num_threads())
    data = torch.ones(4, 8, requires_grad=True)
    layers: Sequence[nn.Module] = (nn.Softplus(), nn.LayerNorm(8), nn.Softmax(1), nn.Tanh())

    def ms(layer: nn.Module, is_cold: bool) -> float:
        (sweep.neg_ if is_cold else partial(layer, data))()
        return sample(partial(layer, data))[0]

    return statistics.fmean(
        max(0.0, statistics.median(ms(layer, True) - ms(layer, False) for _ in range(15)))
        for layer in layers
    )


def _arithmetic() -> Callable[[], object]:
    values = torch.ones(8, 8)

    def step() -> None:
        for _ in range(10):
            (values * values + 1).t().sum(0)[2:].sqrt()

    return step


def _network() -> nn.Module:
    stages = ((nn.Linear(12, 12), nn.LayerNorm(12), nn.Tanh(), nn.Dropout()) for _ in range(3))
    return nn.Sequential(*(nn.Sequential(*stage) for stage in stages))


def _inference() -> Callable[[], object]:
    return torch.no_grad()(partial(_network().eval(), torch.ones(2, 3, 12)))


def _gradients() -> Callable[[], object]:
    model, data = _network(), torch.ones(6, 12)

    def step() -> None:
        model.zero_grad()
        model(data).square().mean().backward()

    return step


def _recurrence() -> Callable[[], object]:
    cell, data = nn.GRUCell(6, 6), torch.ones(2, 6)
    return lambda: cell(data, cell(data, cell(data))).sum().backward()


def _updates() -> Callable[[], object]:
    model = _network()
    model(torch.ones(6, 12)).sum().backward()
    return torch.optim.RMSprop(model.parameters(), momentum=0.5, weight_decay=0.1).step


def _training() -> Callable[[], object]:
    model, data = _network(), torch.ones(6, 12)
    optimizer = torch.optim.Adamax(model.parameters())
    return lambda: (optimizer.zero_grad(), model(data).abs().mean().backward(), optimizer.step())


_PROGRAMS = (_arithmetic, _inference, _gradients, _recurrence, _updates, _training)
