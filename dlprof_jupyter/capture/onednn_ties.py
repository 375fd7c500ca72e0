"""Finds the operator that made each oneDNN call."""

from collections import deque
from collections.abc import Sequence

from dlprof_jupyter.analysis.events import CallTree, Event
from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.formats.verbose_lines import Timed

_ONEDNN_OPS = {
    "aten::mkldnn_convolution": "convolution",
    "aten::convolution_backward": "convolution",
    "aten::mkldnn_rnn_layer": "rnn",
    "aten::mkldnn_rnn_layer_backward": "rnn",
    "aten::mkldnn_linear": "inner_product",
    "aten::gelu": "eltwise",
    "aten::gelu_backward": "eltwise",
}


def tie_by_time(tree: CallTree, line: Timed) -> Event | None:
    """oneDNN prints when a call started, on the same clock as the profiler's events."""
    if line.start_ms is None:
        return None
    middle = round(line.start_ms * 1e6) + round(line.ms * 1e6 / 2)
    found = [op for thread in tree.threads if (op := tree.operator_around(thread, middle))]
    # Within a microsecond of the edge, the clocks may disagree about a short neighbour.
    for index, op in enumerate(found):
        while op.end - op.start < line.ms * 1e6 - 1000 and op.top and op.parent:
            found[index] = op = op.parent
    # With several busy threads, take the operator that is known to call oneDNN and fits best.
    return min(found, key=lambda op: (not _calls_onednn(op), op.end - op.start), default=None)


def tie_without_times(events: Sequence[Event], lines: Sequence[Timed]) -> list[Event | None]:
    """For a process whose oneDNN has already settled on printing no timestamps.

    Each primitive goes to the next operator of its kind and shape, and a reorder goes with the
    primitive that it feeds, or with the one whose result it converts back.
    """
    waiting = deque(event for event in events if event.signature.name in _ONEDNN_OPS)
    tied: list[Event | None] = []
    unplaced: list[int] = []
    current, seen, result = None, set[str](), None
    for index, line in enumerate(lines):
        call = line.call
        layouts = {operand.name.removeprefix("diff_"): operand.layout for operand in call.operands}
        if call.kind == "reorder":
            converts_back = layouts.get("src") == result and layouts.get("dst", "").islower()
            tied.append(current if converts_back and not unplaced else None)
            if tied[-1] is None:
                unplaced.append(index)
            elif line.operation == "exec":
                result = None
            continue
        if current is None or call.direction in seen or not _could_run(current, call):
            skipped = next((n for n, op in enumerate(waiting) if _could_run(op, call)), None)
            current, seen = None, set()
            for _ in range(0 if skipped is None else skipped + 1):
                current = waiting.popleft()
        tied.append(current)
        for reorder in unplaced:
            tied[reorder] = current
        unplaced = []
        if line.operation == "exec":
            seen.add(call.direction)
            written = {"backward_data": "src", "backward_weights": "wei"}.get(call.direction, "dst")
            result = layouts.get(written)
    for reorder in unplaced:
        tied[reorder] = current
    return tied


def _could_run(op: Event, call: LibraryCall) -> bool:
    name, shapes = op.signature.name, op.signature.shapes or ()
    backward = "backward" in name
    if _ONEDNN_OPS[name] != call.kind or backward != call.direction.startswith("backward"):
        return False
    if call.kind != "convolution":
        return True
    source, weight = shapes[1:3] if backward else shapes[:2]
    return f"ic{source[1]}oc{weight[0]}_" in call.problem and f"iw{source[-1]}o" in call.problem


def _calls_onednn(op: Event) -> bool:
    return op.signature.name in _ONEDNN_OPS or "mkldnn" in op.signature.name
