"""`dl.predict`: adds kernels, Python, cold caches and page faults up to a step's time."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import pandas as pd
import psutil
import torch

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.base.progress import Deadline, announce, checked_budget
from dlprof_jupyter.machine.allocator import KEEP_MEMORY, keeps_memory
from dlprof_jupyter.machine.memory import free_bytes
from dlprof_jupyter.machine.thread_counts import checked_count
from dlprof_jupyter.projection.ceilings import measure_ceilings
from dlprof_jupyter.projection.prediction.cold_caches import cold_ms
from dlprof_jupyter.projection.prediction.dry_run import StepTrace, TracedCall, kernel_calls
from dlprof_jupyter.projection.prediction.kernel_times import Kernel, kernel_times
from dlprof_jupyter.projection.prediction.overheads import calibrate, measure_fault_ms
from dlprof_jupyter.projection.prediction.tracing import PAGE, Tracer
from dlprof_jupyter.projection.replay.calls import Call, Refusal
from dlprof_jupyter.projection.replay.replayer import OUT_OF_TIME, Replayer, cpus_in_use
from dlprof_jupyter.projection.results import PredictionData, table_of
from dlprof_jupyter.trials.copying import snapshot_of
from dlprof_jupyter.trials.pool import Hosted, Pool

T = TypeVar("T")

# How far each kind of time is trusted, as a share of itself.
_DOUBT = {"replayed": 0.1, "modelled": 0.2, "roofline": 3.0, "overhead": 0.4, "faults": 0.8}
# glibc always maps blocks of this size afresh.
_ALWAYS_MAPPED = 32 << 20
# Page faults are counted last, when the replays may have spent the budget.
_GRACE_SECONDS = 120


def predict(
    step: Callable[..., object], *inputs: Any, threads: int | None = None, budget: float = 300
) -> PredictionData:
    """Predict the time of `step(*inputs)` once it is warmed up, without doing its arithmetic.

    A copy of the step is traced in a worker process, and its distinct operators are timed alone.
    """
    threads = checked_count("threads", threads) or torch.get_num_threads()
    deadline = Deadline(checked_budget(budget))
    environment = KEEP_MEMORY if keeps_memory() else {}
    with (
        snapshot_of(step, *inputs) as snapshot,
        Pool(deadline, _GRACE_SECONDS, environment, cpus_in_use(threads)) as pool,
        Replayer(deadline, threads) as replayer,
    ):
        announce("Tracing a copy of the step in a worker process.")
        tracer = pool.host(partial(Tracer, snapshot))
        try:
            trace = tracer.call(Tracer.trace, timeout=deadline.left)
        except TrialError as error:
            raise TrialError(f"The step could not be traced. {error}") from error
        ceilings = _needed(replayer, measure_ceilings, "ceilings", threads)
        overheads = _needed(replayer, calibrate, "overheads", 1)
        fault_ms = _needed(replayer, measure_fault_ms, "page fault", threads)
        kernels = kernel_times(trace, replayer, threads, ceilings)
        peak_bytes = _peak_bytes(trace, kernels)
        faults = _page_faults(trace, kernels, peak_bytes, tracer)
    losses = cold_ms(trace, ceilings, overheads.cold_call_ms, peak_bytes)
    table = _table(trace, kernels, losses)
    parts = {
        "kernels": float(table["kernel_ms"].sum()),
        "cold caches": float(table["cold_ms"].sum()),
        "page faults": faults * fault_ms,
        "Python and dispatch": overheads.python_ms(trace),
    }
    by_basis = table.groupby("basis")["kernel_ms"].sum()
    doubts = [_DOUBT[str(basis)] * ms for basis, ms in by_basis.items()]
    doubts += [_DOUBT["overhead"] * ms for ms in (parts["cold caches"], overheads.gross_ms(trace))]
    # Their number depends on the history of a heap, and varies as much between two real runs.
    doubts.append(_DOUBT["faults"] * parts["page faults"])
    doubts.append(sum(kernels[call].spread_ms for call in kernel_calls(trace)))
    total = sum(parts.values())
    return PredictionData(
        threads=threads,
        parts=parts,
        _margin=math.hypot(_DOUBT["replayed"] * total, *doubts) / total if total else 0,
        peak_bytes=peak_bytes,
        table=table,
        depends_on_data=bool(trace.guessed or trace.from_data or trace.varies),
        notes=[*_notes(trace, table, peak_bytes), *replayer.notes()],
    )


def _needed(replayer: Replayer, function: Callable[[Any], T], job: str, threads: int) -> T:
    result = replayer.measure(function, [job], threads, "Calibrating")[job]
    if isinstance(result, Refusal):
        advice = " Raise budget; what was measured is kept." if result is OUT_OF_TIME else ""
        raise TrialError(f"This machine could not be calibrated: {result.reason}.{advice}")
    return result


def _peak_bytes(trace: StepTrace, kernels: Mapping[Call, Kernel]) -> int:
    def during(traced: TracedCall) -> int:
        kernel = kernels.get(traced.call) if traced.call else None
        working = max(accumulate(kernel.allocations), default=0) if kernel else 0
        return traced.live_bytes + max(working, sum(spec.bytes for spec in traced.made))

    return max(map(during, trace.calls), default=0)


def _page_faults(
    trace: StepTrace, kernels: Mapping[Call, Kernel], peak_bytes: int, tracer: Hosted[Tracer]
) -> float:
    allocations = {call: kernel.allocations for call, kernel in kernels.items()}
    if not any(allocations.values()):
        return 0
    if peak_bytes < free_bytes() / 2:
        return statistics.fmean(tracer.call(Tracer.page_faults, allocations))
    sizes = (size for call in kernel_calls(trace) for size in allocations[call])
    return 0 if keeps_memory() else sum(size for size in sizes if size >= _ALWAYS_MAPPED) / PAGE


def _table(trace: StepTrace, kernels: Mapping[Call, Kernel], losses: list[float]) -> pd.DataFrame:
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for traced, loss in zip(trace.calls, losses, strict=True):
        kernel = kernels.get(traced.call) if traced.call else None
        if kernel is None or traced.call is None:
            continue
        shapes = str([list(spec.shape) for spec in traced.call.tensors()])
        identity = {"name": f"aten::{traced.call.name}", "shapes": shapes, "basis": kernel.basis}
        row = rows.setdefault(tuple(identity.values()), {**identity})
        amounts = {
            "calls": 1,
            "kernel_ms": kernel.ms,
            "cold_ms": loss,
            "total_ms": kernel.ms + loss,
        }
        for column, amount in amounts.items():
            row[column] = row.get(column, 0) + amount
    return table_of("prediction", sorted(rows.values(), key=lambda row: -row["total_ms"]))


def _notes(trace: StepTrace, table: pd.DataFrame, peak_bytes: int) -> Iterator[str]:
    def listed(names: Iterable[str]) -> str:
        return ", ".join(sorted(set(names))[:6])

    if trace.guessed:
        yield (
            f"Shapes or branches depend on computed values ({listed(trace.guessed)}). Stand-in "
            "values decided them here, so the real step may do other work."
        )
    if trace.from_data:
        yield f"Shapes depend on the data ({listed(trace.from_data)}); these inputs decided them."
    if trace.varies:
        yield "The step does not call the same operators every time. This is its second run."
    unknown = [one.name for one in trace.calls if not one.call and "profiler::" not in one.name]
    if unknown:
        yield f"The time of these operators is not included: {listed(unknown)}."
    if len(guesses := table["name"][table["basis"] == "roofline"]):
        yield f"These could not be replayed, and count only at their roofline: {listed(guesses)}."
    if trace.is_compiled:
        yield "The step uses a compiled model; this is the prediction for running it eagerly."
    if peak_bytes > psutil.virtual_memory().total:
        yield "The step needs more memory than this machine has."
