"""One recording, from setting its parts up to the finished profile."""

import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import pandas as pd
import torch

from dlprof_jupyter import capture
from dlprof_jupyter.analysis.breakdowns import NS_PER_MS, creation_totals, phase_table, tables_from
from dlprof_jupyter.analysis.call_sites import numbered_sites
from dlprof_jupyter.analysis.events import LABEL
from dlprof_jupyter.analysis.step_times import slowdown_stats, step_stats, throughput_stats
from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.capture.aggregator import Aggregator
from dlprof_jupyter.capture.clock import Clock
from dlprof_jupyter.capture.collector import Collector
from dlprof_jupyter.capture.ledger import Ledger
from dlprof_jupyter.capture.memory_watch import MemoryWatch
from dlprof_jupyter.capture.module_paths import ModulePaths
from dlprof_jupyter.capture.overhead import measure_overhead
from dlprof_jupyter.capture.python_stacks import PythonStacks
from dlprof_jupyter.capture.sampler import Sampler
from dlprof_jupyter.capture.setup_notes import SetupNotes
from dlprof_jupyter.capture.step_finder import StepFinder
from dlprof_jupyter.capture.timer import Timer
from dlprof_jupyter.capture.tracker import Tracker
from dlprof_jupyter.machine.cores import count_cores, processor_name
from dlprof_jupyter.machine.counters import Counters
from dlprof_jupyter.machine.meters import Meters, processor_flags
from dlprof_jupyter.machine.topology import read_topology
from dlprof_jupyter.profiles.facts import Environment, Stats, Usage
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.profiles.tables import from_rows, stacked
from dlprof_jupyter.torch_compat.call_context import hidden_from_compiler
from dlprof_jupyter.torch_compat.call_patches import Patches
from dlprof_jupyter.torch_compat.cpu_allocator import allocates_with_glibc, counting_all_threads
from dlprof_jupyter.torch_compat.device_work import untraced_devices, wait_for_gpus
from dlprof_jupyter.torch_compat.other_profilers import other_profilers_refused

_TIMELINE_EVENTS, _TIMELINE_EVENTS_IN_FULL = 100_000, 1_000_000
_INSTANT_NS = 2_000_000
_SETTINGS = ("OMP_", "KMP_", "GOMP_", "MKL_", "ONEDNN_", "DNNL_", "MALLOC_", "LD_PRELOAD")

_only_run = threading.Lock()
_current: "Run | None" = None


class Run:
    def __init__(self, name: str, full: bool, memory: bool) -> None:
        self._name, self._memory = name, memory
        self._started = time.perf_counter_ns()
        self._forking = False
        self.in_child = False
        with ExitStack() as undo:
            self._claim(undo)
            overhead = measure_overhead()
            self._setup = SetupNotes()
            self._paths = paths = ModulePaths(self._setup.module_called)
            self._ledger, self._steps = Ledger(), StepFinder()
            self._collector = Collector(memory)
            limit = _TIMELINE_EVENTS_IN_FULL if full else _TIMELINE_EVENTS
            self._aggregator = Aggregator(paths.roots, overhead, limit)
            # What earlier code has queued is not this run's work.
            wait_for_gpus()
            if memory:
                self._watch_memory(undo)
            self._counters = undo.enter_context(closing(Counters()))
            self._clock = Clock(Meters(self._counters).read)
            parts = (self._clock, self._ledger, self._steps, self._collector)
            self._sampler = Sampler(full, *parts, self._aggregator)
            self.tracker = Tracker(*parts, self._sampler, paths, self._setup)
            self._patches = Patches(self.tracker)
            undo.callback(self._patches.remove)
            self._timer = Timer(self._clock, self._sampler, self.tracker.on_timer)
            undo.callback(self._timer.stop)
            self._stacks = PythonStacks(self._clock, self._ledger, self.tracker)
            undo.callback(self._stacks.stop)
            self._stacks.sampler.start()
            self.tracker.begin()
            self._undo = undo.pop_all()

    def finish(self, failure: type[BaseException] | None) -> ProfileData:
        with self._undo, self.tracker.lock:
            try:
                wait_for_gpus()
            finally:
                cpu, now, paused = self._clock.cpu_ns(), self._clock.now(), self._clock.paused_ns
                totals = self._clock.totals()
                self.tracker.finish(now)
                self._stacks.stop()
                self._sampler.finish(now)
        usage: dict[str, Any] = {
            "cpu_ms": max(0, cpu - self._stacks.sampler.cpu_ns) / NS_PER_MS,
            "paused_ms": paused / NS_PER_MS,
        }
        usage["page_faults"] = totals.get("page_faults")
        counted: dict[str, Any] = {n: totals[n] for n in Usage.__struct_fields__ if n in totals}
        counted.update(self._clock.typical_step(self._steps.guesses))
        usage["usage"] = Usage(
            **counted,
            worker_cpu_ms=self._setup.worker_cpu_ms(),
            no_counters=self._counters.refusal,
        )
        return self._profile(now, usage, failure)

    def _claim(self, undo: ExitStack) -> None:
        global _current
        if not _only_run.acquire(blocking=False):
            raise DlprofError("Profiles cannot be nested: %%dlprof or dl.record() is running.")
        undo.callback(_release)
        self._in_parent_only = undo.enter_context(ExitStack())
        self._in_parent_only.enter_context(other_profilers_refused())
        _current, capture.is_recording = self, True

    def _watch_memory(self, undo: ExitStack) -> None:
        if read_total := self._in_parent_only.enter_context(counting_all_threads()):
            self._collector.watch = MemoryWatch(read_total)
            undo.callback(self._collector.watch.stop)

    def _profile(
        self, now: int, usage: dict[str, Any], failure: type[BaseException] | None
    ) -> ProfileData:
        ledger, log, compile_ns = self._ledger, self._collector.log, self.tracker.compile_ns
        phases = ledger.close(now)
        phases["other"] += compile_ns
        steps = self._steps.finish(self.tracker.last_pass_ended, failed=failure is not None)
        steps = self.tracker.tokens.with_tokens(steps)
        tables = tables_from(ledger.tally)
        tables["ops"] = _with_timed_labels(tables["ops"], self.tracker.labels)
        memory_stats, memory_tables = self._aggregator.memory.results()
        libraries = ledger.tally.libraries
        # If the budget ran out with the last step, only an instant after it went unrecorded.
        sampled = ledger.unrecorded_ns > (_INSTANT_NS if steps["recorded"].all() else 0)
        # On crowded cores, recording's own work waits for one as all else does.
        on_a_core = max(0.1, 1 - (usage["usage"].queued_ms or 0) * NS_PER_MS / max(now, 1))
        stats: dict[str, Any] = {
            "sampled": sampled,
            "coverage": min(1.0, ledger.covered_ns / now) if sampled else 1.0,
            "recorded_share": ledger.recorded_ns / max(now, 1),
            "compile_ms": compile_ns / NS_PER_MS,
            "onednn_ms": libraries["onednn"].total / NS_PER_MS if log.has_onednn else None,
            "mkl_ms": libraries["mkl"].total / NS_PER_MS if log.has_mkl else None,
            "device_busy_ms": libraries["device"].device / NS_PER_MS or None,
            "peak_bytes": 0 if self._memory else None,
            "setup": self._setup.summary(self._stacks.splits()),
            "lines_skewed": self._stacks.is_skewed(now),
            **usage,
            **creation_totals(ledger.tally),
            **memory_stats,
            **step_stats(steps),
            **slowdown_stats(steps, ledger.recorded_ns, ledger.overhead_ns / on_a_core),
        }
        generation = self.tracker.tokens.generation(stats.get("slowdown"))
        stats |= throughput_stats(steps, stats.get("slowdown"), generation)
        stats |= {"generation": generation, "feeds": self.tracker.tokens.feeds()}
        if self._memory and (sampled or self._missed_other_threads):
            stats["peak_sampled"] = True
        events = self._aggregator.timeline.table()
        environment = _environment(log.header, on_gpu=not tables["kernels"].empty)
        stats["waited_ms"] = (time.perf_counter_ns() - self._started) / NS_PER_MS
        return ProfileData(
            name=self._name,
            source="run",
            wall_ms=(now + compile_ns) / NS_PER_MS,
            stats=Stats(**stats),
            environment=environment,
            notes=list(self._notes(failure, tables["ops"], steps["recorded"])),
            phases=phase_table(phases),
            steps=steps,
            models=self._paths.models,
            events=events,
            lines=self._stacks.lines.table(),
            dataflow=self._aggregator.dataflow.table(numbered_sites(ledger.tally)),
            **tables,
            **memory_tables,
        )

    @property
    def _missed_other_threads(self) -> bool:
        return self._collector.watch is None and self.tracker.saw_other_threads

    def _notes(
        self, failure: type[BaseException] | None, ops: pd.DataFrame, recorded: "pd.Series[bool]"
    ) -> Iterator[str]:
        sampler, aggregator = self._sampler, self._aggregator
        if failure is not None:
            yield f"The code stopped early with {failure.__name__}; this is what ran until then."
        yield from self._collector.log.missing()
        for device in untraced_devices():
            yield (
                f"Work on {device.upper()} is not recorded. The wall time includes it, but an "
                "operator, a phase or a step there shows only the time to launch it or to wait."
            )
        if sampler.failure is not None:
            yield f"Recording stopped early on an error in dlprof-jupyter: {sampler.failure!r}."
        if (error := self._stacks.sampler.failure) is not None:
            yield f"Python lines were sampled only until an error in dlprof-jupyter: {error!r}."
        if self._ledger.scaled_by_time:
            yield (
                "Code without steps was sampled by time, so its call counts are estimates. "
                "Mark steps with r.step() in dl.record(), or use --full."
            )
        if sampler.was_cut:
            yield (
                "A long Python loop inside an operator or a backward pass was recorded in part. "
                "What followed it there may be missing; --full records everything."
            )
        elif sampler.was_blocked:
            yield "Recording was held up at times, because a thread was inside an operator."
        if not self._ledger.scaled_by_time and (rare := _rare_operators(ops)):
            yield (
                f"Too few calls of {rare} were recorded to count them: their `calls` and times "
                "are rough estimates (see `calls_error`). --full counts every call."
            )
        # What comes in one step of n misses 3n random steps one time in twenty.
        if 6 <= (seen := int(recorded.sum())) < len(recorded) / 2:
            yield f"Quick work in fewer than 1 of {seen // 3:,} steps may have no row."
        if self._ledger.missed_a_pass:
            yield "Some kinds of pass were never recorded, and their operators are missing."
        if self._memory and self.tracker.saw_other_threads:
            yield "With --memory, torch records the operators of the calling thread only."
        if aggregator.saw_other_threads:
            yield "Several threads ran operators, so operator times can exceed the wall time."
        if aggregator.timeline_is_cut:
            yield f"The timeline keeps only the first {len(aggregator.timeline):,} recorded events."

    def before_fork(self) -> None:
        self._stacks.before_fork(sys._getframe(1))
        if self.tracker.lock.acquire(blocking=False):
            try:
                self._forking = self._sampler.before_fork(self._clock.now(), sys._getframe(1))
            finally:
                if not self._forking:
                    self.tracker.lock.release()

    def after_fork_in_parent(self) -> None:
        if self._forking:
            self._forking = False
            try:
                self._sampler.after_fork(self._clock.now())
            finally:
                self.tracker.lock.release()

    def after_fork_in_child(self) -> None:
        """DataLoader workers must neither record nor print."""
        self.in_child = True
        self._patches.remove()
        self._in_parent_only.close()
        self._collector.drop_in_child()
        _release()
        self._stacks.after_fork_in_child()


def _release() -> None:
    global _current
    _current, capture.is_recording = None, False
    _only_run.release()


@hidden_from_compiler
def _tell_current_run(method: Callable[[Run], None]) -> None:
    if _current is not None:
        method(_current)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=partial(_tell_current_run, Run.before_fork),
        after_in_parent=partial(_tell_current_run, Run.after_fork_in_parent),
        after_in_child=partial(_tell_current_run, Run.after_fork_in_child),
    )


def _rare_operators(ops: pd.DataFrame) -> str:
    """The costliest of those whose count is known to no better than a fifth."""
    if not ops["name_calls_error"].any():
        return ""
    totals = ops.groupby("name")[["calls", "name_calls_error", "total_ms"]].sum()
    rare = totals[totals["name_calls_error"] > totals["calls"] / 5].nlargest(4, "total_ms").index
    return ", ".join(rare[:3]) + (" and others" if len(rare) > 3 else "")


def _with_timed_labels(ops: pd.DataFrame, labels: dict[str, list[int]]) -> pd.DataFrame:
    """A label may span many windows, so its calls and total come from our own clock."""
    is_timed = (ops["kind"] == LABEL) & ops["name"].isin(labels)
    recorded = dict(tuple(ops[is_timed].groupby("name")))
    rows = []
    for name, (calls, ns) in labels.items():
        row: dict[str, Any] = {
            "name": name,
            "shapes": "[]",
            "phase": "other",
            "kind": LABEL,
            "recorded_calls": 0,
        }
        if (parts := recorded.get(name)) is not None:
            own_share = parts["self_ms"].sum() / (parts["total_ms"].sum() or 1)
            row["phase"] = parts.groupby("phase")["total_ms"].sum().idxmax()
            row["self_ms"] = own_share * ns / NS_PER_MS
            row["recorded_calls"] = int(parts["recorded_calls"].sum())
        exact = {"calls": calls, "calls_error": 0, "name_calls_error": 0}
        rows.append({**row, **exact, "total_ms": ns / NS_PER_MS})
    merged = stacked("ops", [ops[~is_timed], from_rows("ops", rows)])
    return merged.sort_values("self_ms", ascending=False, kind="stable", ignore_index=True)


def _environment(header: dict[str, Any], on_gpu: bool) -> Environment:
    cores, topology = count_cores(), read_topology()
    in_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    return Environment(
        cpu=processor_name(),
        isa=header.get("isa") or torch.backends.cpu.get_cpu_capability(),
        system=f"{platform.system()} {platform.machine()}",
        logical_cores=cores.logical,
        physical_cores=cores.physical,
        usable_cores=cores.usable,
        fast_cores=topology.fast_cores,
        allocator="glibc" if allocates_with_glibc() else "other",
        sockets=topology.sockets,
        socket_cores=topology.cores_per_socket,
        cpu_flags=processor_flags(),
        device=torch.cuda.get_device_name() if on_gpu else None,
        python=platform.python_version(),
        torch=str(torch.__version__),
        onednn=header.get("onednn"),
        mkl=header.get("mkl"),
        intra_threads=torch.get_num_threads(),
        inter_threads=torch.get_num_interop_threads(),
        world_size=torch.distributed.get_world_size() if in_job else None,
        variables={
            name: text.encode(errors="replace").decode()
            for name, text in os.environ.items()
            # threadpoolctl sets this one on import; it has no bearing on speed.
            if name.startswith(_SETTINGS) and name != "KMP_DUPLICATE_LIB_OK"
        },
    )
