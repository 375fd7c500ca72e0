"""The GPU's side of a profiler session: kernels, copies, and the calls that launched them."""

import re
from typing import Any, NamedTuple

import torch
from torch._C._autograd import DeviceType

from dlprof_jupyter.analysis.events import DeviceEvent, Event, RuntimeCall

_C: Any = torch._C
# Calls that are newer than the tracer's table of names come as INVALID.
_RUNTIME_CALL = re.compile(r"(cuda|cu|hip)[A-Z]\w+$|INVALID$")


class DeviceWork(NamedTuple):
    events: list[DeviceEvent]
    launches: dict[int, int]
    """By an event's place, the number that it shares with its runtime call."""
    calls: list[RuntimeCall]
    """Those that launch or wait."""


def wait_for_gpus() -> bool:
    """Whether any is in use. Waiting for an unused one would take memory on it."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    used = [device for device in devices if _C._cuda_hasPrimaryContext(device)]
    for device in used:
        torch.cuda.synchronize(device)
    for kind in (others := untraced_devices()):
        for device in range(getattr(torch, kind).device_count()):
            torch.xpu.synchronize(device) if kind == "xpu" else torch.mps.synchronize()
    return bool(used or others)


def untraced_devices() -> list[str]:
    """The kinds in use whose kernels we cannot record."""
    uses_mps = torch.backends.mps.is_available() and torch.mps.current_allocated_memory() > 0
    return ["mps"] * uses_mps + ["xpu"] * torch.xpu.is_initialized()


def is_capturing_a_cuda_graph() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_host_operator(raw: Any) -> bool:
    # The tracer's own bookkeeping, such as "Activity Buffer Request", is on device -1.
    is_torchs = raw.device_index() >= 0 and not raw.linked_correlation_id()
    return is_torchs and raw.device_type() == DeviceType.CPU and not _is_runtime_call(raw)


def device_work(raws: list[Any], operators: dict[int, Event]) -> DeviceWork:
    """`operators` are by their correlation id, to which whatever they launched links."""
    work = DeviceWork([], {}, [])
    for raw in raws:
        if raw.device_type() != DeviceType.CPU and not raw.is_user_annotation():
            name, launcher = raw.name(), operators.get(raw.linked_correlation_id())
            stream = f"GPU {raw.device_index()} stream {raw.device_resource_id()}"
            is_kernel = not name.startswith(("Memcpy", "Memset"))
            work.launches[len(work.events)] = raw.correlation_id()
            work.events.append(
                DeviceEvent(name, is_kernel, stream, raw.start_ns(), raw.end_ns(), launcher)
            )
    launching = set(work.launches.values())
    for raw in filter(_is_runtime_call, raws):
        name, launch = raw.name(), raw.correlation_id()
        if launch in launching or "Synchronize" in name or "WaitEvent" in name:
            caller = operators.get(raw.linked_correlation_id())
            thread = caller.thread if caller else raw.device_resource_id()
            work.calls.append(RuntimeCall(name, thread, raw.start_ns(), raw.end_ns(), launch))
    return work


def _is_runtime_call(raw: Any) -> bool:
    is_on_host = raw.device_type() == DeviceType.CPU and not raw.is_user_annotation()
    return bool(is_on_host and _RUNTIME_CALL.match(raw.name()))
