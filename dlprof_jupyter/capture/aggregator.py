"""Folds each chunk of raw events into the ledger's samples, so that the events can be dropped."""

from bisect import bisect_right
from collections import defaultdict

from dlprof_jupyter.analysis.attribution import Attribution, merge_repeats
from dlprof_jupyter.analysis.call_placement import TiedCall
from dlprof_jupyter.analysis.dataflow import Dataflow
from dlprof_jupyter.analysis.directions import direction_of
from dlprof_jupyter.analysis.events import OP, CallTree, Event, ModuleNode
from dlprof_jupyter.analysis.memory import MemoryTracker
from dlprof_jupyter.analysis.overlaps import wall_shares
from dlprof_jupyter.analysis.tally import CallSite
from dlprof_jupyter.analysis.timeline import Timeline, busy_time
from dlprof_jupyter.capture.collector import Chunk, Mark
from dlprof_jupyter.capture.ledger import Sample
from dlprof_jupyter.capture.library_log import timed_lines
from dlprof_jupyter.capture.mkl_ties import OrderMatcher
from dlprof_jupyter.capture.onednn_ties import tie_by_time, tie_without_times
from dlprof_jupyter.capture.overhead import Overhead
from dlprof_jupyter.formats.verbose_lines import Timed

# Python time between two operators of one phase belongs to it, unless it is long enough to be work.
_LONGEST_GLUE_NS = 200_000


class Aggregator:
    def __init__(self, roots: ModuleNode, overhead: Overhead, timeline_events: int) -> None:
        self.timeline = Timeline()
        self.memory = MemoryTracker()
        self.dataflow = Dataflow()
        self.timeline_is_cut = self.saw_other_threads = False
        self._attribution = Attribution(roots)
        self._overhead = overhead
        self._timeline_events = timeline_events

    def add(self, chunk: Chunk) -> None:
        """Every mark's span must have its sample."""
        if not chunk.mark_times:
            return
        tree = CallTree(chunk.events)
        differentiable = self._attribution.apply(tree)
        merge_repeats(tree)
        origin = chunk.mark_times[0] - chunk.marks[0].now
        keeps_events = len(self.timeline) < self._timeline_events
        self.timeline_is_cut |= not keeps_events and bool(tree.events)

        starts = [event.start for event in tree.events]
        edges = [0, *(bisect_right(starts, time) for time in chunk.mark_times[1:]), len(starts)]
        by_mark = [tree.events[edges[n] : edges[n + 1]] for n in range(len(chunk.mark_times))]
        for kernel in chunk.device.events:
            if kernel.launcher is not None:
                kernel.launcher.device += kernel.end - kernel.start
        ends = [*chunk.mark_times[1:], None]
        for mark, events, end in zip(chunk.marks, by_mark, ends, strict=False):
            self._settle_phases(mark, events, end, differentiable, bool(chunk.device.events))
            sample = _sample_of(mark)
            sample.overhead_ns += len(events) * self._overhead.event_ns
            for event in events:
                sample.tally.add_event(event)

        self._add_library_calls(chunk, tree, by_mark, origin if keeps_events else None)
        self._add_kernels(chunk)
        self.dataflow.add(tree.events, chunk.uses_of)
        self.memory.add(chunk.allocations, tree, origin)
        if keeps_events:
            self.timeline.add_events(tree.events, origin)
            self.timeline.add_device_events(chunk.device.events, origin, chunk.device.launches)
            for call in chunk.device.calls:
                self.timeline.add_runtime_call(call, tree, origin)

    def _settle_phases(
        self,
        mark: Mark,
        events: list[Event],
        end: int | None,
        differentiable: set[Event],
        on_gpu: bool,
    ) -> None:
        """The span gives the phase, except for a loss inside a forward pass, and in gaps."""
        base, shifts = mark.span.stratum.phase, _sample_of(mark).tally.phases
        previous: Event | None = None
        shifted_until = 0
        for event in events:
            if event.thread != mark.thread:
                # Autograd runs a GPU's nodes on a thread of its own, while the caller waits.
                self.saw_other_threads |= not (on_gpu and base == "backward")
                event.phase = event.phase or "other"
                continue
            if base != "other":
                event.phase = "loss" if base == "forward" and event.phase == "loss" else base
            elif event.phase not in ("forward", "loss", "backward"):
                in_graph = (event.top or event) in differentiable
                event.phase = mark.span.graph_phase if in_graph else "other"
            if event.phase != base and event.start >= shifted_until and event.phase:
                length = event.total if end is None else min(event.total, end - event.start)
                if previous and previous.phase == event.phase:
                    glue = event.start - previous.end
                    length += glue if 0 < glue < _LONGEST_GLUE_NS else 0
                shifts[event.phase].total += length
                shifts[base].total -= length
                shifted_until, previous = event.end, event
            elif event.start >= shifted_until and event.signature.kind == OP:
                previous = event

    def _add_library_calls(
        self, chunk: Chunk, tree: CallTree, by_mark: list[list[Event]], origin: int | None
    ) -> None:
        positions = [mark.log_position for mark in chunk.marks[: len(by_mark)]]
        lines_by_mark: dict[int, list[Timed]] = defaultdict(list)
        logged = list(timed_lines(chunk.log))
        shares = _shares_of_wall_time([line for _, line in logged])
        for position, line in logged:
            lines_by_mark[max(0, bisect_right(positions, position) - 1)].append(line)
        # Other threads take no notice of marks, so their calls are matched across the chunk.
        one_thread = len(tree.threads) == 1
        matcher = None if one_thread else OrderMatcher(tree.events)
        used: dict[Event, float] = defaultdict(float)
        drawn: list[TiedCall] = []
        for index, lines in lines_by_mark.items():
            sample = _sample_of(chunk.marks[index])
            sample.overhead_ns += len(lines) * self._overhead.line_ns
            ops = _tie(lines, tree, by_mark[index], matcher)
            of_team = _shares_of_team(lines, ops)
            for line, op in zip(lines, ops, strict=True):
                ns = line.ms * 1e6 * shares.get(id(line), 1)
                site = CallSite(
                    line.call,
                    direction_of(line.call, op, tree),
                    op.signature if op else None,
                    op.phase if op else chunk.marks[index].span.stratum.phase,
                )
                sample.tally.add_call(
                    line.operation, site, ns * of_team.get((line.call.library, op), 1)
                )
                if line.operation != "exec" or line.worker:
                    continue
                if op is not None:
                    # Calls made side by side cannot take more wall time than their operator.
                    ns = min(ns, max(0, op.end - op.start - used[op]))
                    if origin is not None:
                        start = None if line.start_ms is None else round(line.start_ms * 1e6)
                        drawn.append(TiedCall(line.call, op, round(ns), start))
                    used[op] += ns
                sample.tally.libraries[line.call.library].add(ns)
        if origin is not None:
            self.timeline.add_library_calls(drawn, tree.events, origin)

    def _add_kernels(self, chunk: Chunk) -> None:
        by_sample = defaultdict(list)
        for kernel in chunk.device.events:
            launched = kernel.launcher.start if kernel.launcher else kernel.start
            index = max(0, bisect_right(chunk.mark_times, launched) - 1)
            by_sample[_sample_of(chunk.marks[index])].append(kernel)
        for sample, kernels in by_sample.items():
            sample.tally.libraries["device"].device += busy_time(kernels)
            for kernel in kernels:
                if kernel.is_kernel:
                    sample.tally.add_kernel(kernel)


def _shares_of_wall_time(lines: list[Timed]) -> dict[int, float]:
    """By the line's id. An operator may call oneDNN from all its threads at once."""
    dated = [line for line in lines if line.start_ms is not None and line.operation == "exec"]
    shares = wall_shares([line.start_ms or 0 for line in dated], [line.ms for line in dated])
    return dict(zip(map(id, dated), shares.tolist(), strict=True))


def _shares_of_team(
    lines: list[Timed], ops: list[Event | None]
) -> dict[tuple[str, Event | None], float]:
    """MKL gives no time of day. An operator's calls from all threads last as long as its own."""
    own: dict[Event | None, float] = defaultdict(float)
    team: dict[Event | None, float] = defaultdict(float)
    for line, op in zip(lines, ops, strict=True):
        if line.call.library == "mkl":
            team[op] += line.ms
            own[op] += 0 if line.worker else line.ms
    return {("mkl", op): own[op] / ms for op, ms in team.items() if ms}


def _sample_of(mark: Mark) -> Sample:
    assert mark.span.sample is not None
    return mark.span.sample


def _tie(
    lines: list[Timed], tree: CallTree, events: list[Event], matcher: OrderMatcher | None
) -> list[Event | None]:
    if matcher is None:
        matcher = OrderMatcher(events if any(one.call.library == "mkl" for one in lines) else ())
    undated = [line for line in lines if line.call.library == "onednn" and line.start_ms is None]
    by_order = iter(tie_without_times(events, undated) if undated else ())
    return [
        matcher.tie(line)
        if line.call.library == "mkl"
        else next(by_order)
        if line.start_ms is None
        else tie_by_time(tree, line)
        for line in lines
    ]
