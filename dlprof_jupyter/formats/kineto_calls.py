"""The calls into a GPU's runtime that launch or wait, and what a trace says that they wait for."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from dlprof_jupyter.analysis.events import DeviceEvent, RuntimeCall
from dlprof_jupyter.formats.kineto_json import Arguments, Record

_MAY_WAIT = re.compile(r"Synchronize|WaitEvent|^(cuda|hip)(Free|FreeHost|HostFree)$")


def stream_name(device: object, stream: object) -> str:
    return f"GPU {device} stream {str(stream).removeprefix('stream ')}"


def runtime_calls(
    calls: Mapping[Hashable, tuple[Hashable, int, int, Hashable, str]],
    work: Iterable[tuple[DeviceEvent, Arguments]],
    syncs: Iterable[Record],
) -> dict[Hashable, RuntimeCall]:
    """By correlation id. `syncs` are the `cuda_sync` records, which not every trace has."""
    launching = {(event.stream, args.correlation) for event, args in work}
    launched = {correlation for _, correlation in launching}
    kept: dict[Hashable, RuntimeCall] = {}
    for correlation, (thread, start, end, _, name) in calls.items():
        if correlation is not None and (correlation in launched or _MAY_WAIT.search(name)):
            kept[correlation] = RuntimeCall(name, thread, start, end, len(kept))
    by_stream = defaultdict(list)
    for stream, number in sorted(
        (stream, one) for stream, one in launching if isinstance(one, int) and one in kept
    ):
        by_stream[stream].append(number)
    for sync in syncs:
        args = sync.args or Arguments()
        if args.correlation not in kept or args.correlation in launched:
            continue
        call = kept[args.correlation]
        if sync.name == "Stream Sync":
            call.stream = stream_name(sync.pid, sync.tid)
        elif isinstance(args.awaited_record, int) and args.awaited_record >= 0:
            awaited = stream_name(sync.pid, args.awaited_stream)
            # Ids grow with each call, so an event stands for the last launch with a lower one.
            if place := bisect_left(by_stream[awaited], args.awaited_record):
                call.launch = kept[by_stream[awaited][place - 1]].launch
            if "WaitEvent" in call.name:
                call.stream = stream_name(sync.pid, sync.tid)
    return kept
