"""In the worker: times one call alone."""

import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
import torch

from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.analysis.traffic import TensorSpec
from dlprof_jupyter.capture.library_log import LibraryLog, timed_lines
from dlprof_jupyter.machine.memory import free_bytes
from dlprof_jupyter.machine.meters import faults_so_far
from dlprof_jupyter.projection.replay.calls import Call, OutputSpec, Refusal, Replay
from dlprof_jupyter.projection.replay.operands import (
    Operands,
    named_arguments,
    operator_of,
    spec_of,
    split,
)
from dlprof_jupyter.torch_compat.operators import native_function
from dlprof_jupyter.torch_compat.profiler_session import ProfilerSession, read_allocations
from dlprof_jupyter.torch_compat.trees import tensors_in

LARGE_BLOCK = 32 << 10
"""Smaller allocations come from the allocator's free lists, and cause no page faults."""

_SECONDS_PER_CALL, _SAMPLE_SECONDS, _LONG_SECONDS = 0.004, 100e-6, 0.25
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_REPEATS = 3, 9, 30
_MOST_SETTLING, _FEW_FAULTS = 8, 8
_WITH_LIBRARY_CALLS = ("conv", "mm", "linear", "rnn", "lstm", "gelu", "matmul", "mv", "dot")


def most_bytes() -> int:
    """The most that one replay's tensors may take. Libraries need as much again to work in."""
    return free_bytes() // 4


def identity_of(call: LibraryCall) -> str:
    return "|".join(msgspec.structs.astuple(call))


def time_call(call: Call) -> Replay | Refusal:
    if (needed := _bytes_needed(call)) > most_bytes():
        raise MemoryError(f"it needs {needed / 1e9:.3g} GB")
    try:
        # oneDNN's LSTM keeps its workspace for the backward pass only while gradients are on.
        with torch.set_grad_enabled("rnn" in call.name and call.arguments[-1] is True):
            return _timed(call, Operands(call))
    except (RuntimeError, TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
        if "can't allocate memory" in str(error):
            # A refusal would be remembered, and memory may be free another time.
            raise MemoryError("it needs more memory than is free") from error
        return Refusal(f"torch refused it: {str(error).splitlines()[0][:160]}")


def outputs_of(call: Call) -> list[OutputSpec] | Refusal:
    """From shapes alone: nothing is allocated."""
    try:
        named = named_arguments(call, _on_meta)
        if "device" in named:
            named["device"] = "meta"
        arguments, keywords = split(call, named)
        outputs = tensors_in(operator_of(call)(*arguments, **keywords))
    except Exception as error:
        return Refusal(str(error)[:160])
    places = {
        id(value.untyped_storage()): place
        for place, value in enumerate(named.values())
        if isinstance(value, torch.Tensor)
    }
    given = {id(value) for value in named.values()}
    return [
        OutputSpec(spec_of(one), places.get(id(one.untyped_storage())), id(one) in given)
        for one in outputs
        if one.layout == torch.strided
    ]


def _on_meta(spec: TensorSpec) -> torch.Tensor:
    dtype = getattr(torch, spec.dtype)
    return torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device="meta")


def _bytes_needed(call: Call) -> int:
    needed = sum(spec.span_bytes for spec in call.tensors())
    # Small inputs can ask for a huge output, as an outer product or `zeros` does.
    if isinstance(outputs := outputs_of(call), list):
        needed += sum(one.spec.bytes for one in outputs if one.shares is None)
    return needed


def _timed(call: Call, operands: Operands) -> Replay:
    operator = native_function(operator_of(call))

    def seconds_each(repeats: int) -> float:
        arguments, keywords = operands.fresh()
        started = time.perf_counter()
        for _ in range(repeats):
            operator(*arguments, **keywords)
        return (time.perf_counter() - started) / repeats

    outputs, allocations = _first_call(operator, operands)
    if allocations:
        _settle_heap(lambda: seconds_each(1))
    in_libraries: dict[str, float] = {}
    if any(word in call.name for word in _WITH_LIBRARY_CALLS):
        first, in_libraries = _logged(lambda: seconds_each(1))
    else:
        first = seconds_each(1)
    repeats = max(1, min(_MOST_REPEATS, int(_SAMPLE_SECONDS / first)))
    wanted = int(_SECONDS_PER_CALL / (first * repeats))
    # In a long call, the log's few microseconds do not count.
    samples = [first] if first > _SECONDS_PER_CALL else []
    fewest = 2 if first > _LONG_SECONDS else _FEWEST_SAMPLES
    while len(samples) < max(fewest, min(_MOST_SAMPLES, wanted)):
        if in_libraries and samples and first > _SECONDS_PER_CALL:
            seconds, again = _logged(lambda: seconds_each(1))
            in_libraries = {key: min(ms, again.get(key, ms)) for key, ms in in_libraries.items()}
            samples.append(seconds)
        else:
            samples.append(seconds_each(repeats))
    best, typical = 1e3 * min(samples), 1e3 * statistics.median(samples)
    return Replay(best, typical, outputs, allocations, tuple(in_libraries.items()))


def _settle_heap(run: Callable[[], float]) -> None:
    """Outputs can land on new pages for several calls, and page faults are counted apart."""
    for _ in range(_MOST_SETTLING):
        before = faults_so_far()
        if run() > _LONG_SECONDS or faults_so_far() - before < _FEW_FAULTS:
            return


def _first_call(operator: Any, operands: Operands) -> tuple[tuple[TensorSpec, ...], Any]:
    """Creates the primitives, and shows what the call allocates."""
    arguments, keywords = operands.fresh()
    inputs = [one for one in tensors_in((arguments, keywords)) if one.layout == torch.strided]
    shared = {id(one.untyped_storage()) for one in inputs}
    is_large = any(one.nbytes >= LARGE_BLOCK for one in inputs)
    session = ProfilerSession(memory=True, with_gpu=False) if is_large else None
    try:
        result = operator(*arguments, **keywords)
    finally:
        recorded = session and session.stop()
    outputs = tuple(
        spec_of(one)
        for one in tensors_in(result)
        if one.layout == torch.strided and id(one.untyped_storage()) not in shared
    )
    if recorded is None:
        return outputs, tuple(one.bytes for one in outputs if one.bytes >= LARGE_BLOCK)
    blocks = sorted(read_allocations(recorded, threading.get_native_id()))
    return outputs, tuple(one.size for one in blocks if abs(one.size) >= LARGE_BLOCK)


def _logged(run: Any) -> tuple[float, dict[str, float]]:
    log = _log()
    log.start()
    try:
        seconds = run()
    finally:
        text = log.stop()
    times = defaultdict(list)
    for _, line in timed_lines(text):
        if line.operation == "exec":
            times[identity_of(line.call)].append(line.ms)
    return seconds, {identity: statistics.fmean(each) for identity, each in times.items()}


@cache
def _log() -> LibraryLog:
    return LibraryLog()
