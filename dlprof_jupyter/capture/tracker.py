"""Follows the running code: which phase it is in, which module, and which step."""

import threading
from collections.abc import Hashable
from contextlib import ExitStack
from time import perf_counter_ns
from types import FrameType
from typing import Any

import torch

from dlprof_jupyter.analysis.events import ModuleNode, phase_of_name
from dlprof_jupyter.capture.batch_sizes import BatchReader
from dlprof_jupyter.capture.clock import Clock
from dlprof_jupyter.capture.collector import Collector, OpenRange
from dlprof_jupyter.capture.ledger import Ledger, Stratum
from dlprof_jupyter.capture.module_paths import ModulePaths
from dlprof_jupyter.capture.sampler import Sampler
from dlprof_jupyter.capture.setup_notes import SetupNotes
from dlprof_jupyter.capture.step_finder import StepFinder
from dlprof_jupyter.capture.token_batches import Stage, TokenReader
from dlprof_jupyter.capture.token_log import TokenLog
from dlprof_jupyter.torch_compat.call_context import hidden_from_compiler

# Which phases may interrupt which: an optimizer runs closures, and a module may train another.
_MAY_NEST = {
    "optimizer": ("data", "forward", "loss", "backward"),
    "forward": ("backward", "optimizer"),
}
_MOST_REPEATS = 8
_MOST_LABELS = 10_000


class _Part:
    """What a span is, and what came before it. Each repeat within a step has a stratum."""

    __slots__ = ("repeats", "step", "strata")

    def __init__(self) -> None:
        self.step, self.repeats = -1, 0
        self.strata: list[tuple[Stratum, Stratum]] = []
        """For the span, and for the gap after it."""


class _Entered(OpenRange):
    """Something that was entered and is yet to be left. Few fields are ever set."""

    phase: str | None = None
    """Set if it began a span."""
    strata: tuple[Stratum, Stratum]
    module: tuple[ModuleNode, torch.nn.Module] | None = None
    optimizer = started = 0
    is_backward = has_called_a_model = False


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.modules: list[_Entered] = []
        self.in_backward = 0


class Tracker:
    """Spans come from one thread: the one that began recording, or if that one only waits, the
    first that runs a model. Every method is called from the user's code, so it must be cheap.
    """

    def __init__(
        self,
        clock: Clock,
        ledger: Ledger,
        steps: StepFinder,
        collector: Collector,
        sampler: Sampler,
        paths: ModulePaths,
        setup: SetupNotes,
    ) -> None:
        self.ignores_modules = False
        self.labels: dict[str, list[int]] = {}
        """Calls and nanoseconds of each label, over the whole run."""
        self.compile_ns = self.last_pass_ended = self._optimizers_noted = 0
        self.saw_other_threads = False
        self.tokens = TokenLog()
        self.lock = threading.RLock()
        self._clock, self._ledger, self._steps = clock, ledger, steps
        self._collector, self._sampler, self._paths = collector, sampler, paths
        self._setup = setup
        self._owner = self._driver = threading.current_thread()
        self._driver_id: int | None = None
        self._spans: list[_Entered] = []
        self._previous_phase: str | None = None
        self._parts: dict[Hashable, _Part] = {}
        self._readers: dict[ModuleNode, BatchReader] = {}
        self._token_readers: dict[ModuleNode, TokenReader] = {}
        self._learning: BatchReader | None = None
        self._thread = _ThreadState()
        self._open_labels: dict[int, _Entered] = {}
        self._compiling: ExitStack | None = None
        self._finished = False

    @property
    def driver_id(self) -> int | None:
        return self._driver_id

    @property
    def is_compiling(self) -> bool:
        return self._compiling is not None

    def begin(self) -> None:
        with self.lock:
            self._sampler.begin()
            self._begin_span(self._ledger.stratum("start", "other"), 0)

    def module_entered(self, module: torch.nn.Module, args: Any, kwargs: Any) -> _Entered | None:
        state = self._thread
        modules = state.modules
        caller = modules[-1].module if modules else None
        if caller and caller[0].compiled:
            return None
        entered = _Entered()
        if caller is not None:
            node = self._paths.node_of(module, caller)
            if self._learning is not None and threading.get_ident() == self._driver_id:
                self._learn_batch(self._learning, module, args)
        elif state.in_backward:
            node = self._paths.node_run_again(module)
        else:
            node = self._paths.node_of(module, None)
            training, with_grad = module.training, torch.is_grad_enabled()
            self._setup.modes[node, training, with_grad] = None
            phase = "loss" if node.is_loss else "forward"
            if (reader := self._token_readers.get(node)) is None:
                reader = self._token_readers[node] = TokenReader(module)
            tokens = reader.read(args, kwargs, training and with_grad) if reader.applies else None
            stage = tokens and tokens.stage
            opens = stage is Stage.PREFILL and self.tokens.last_stage is not stage
            identity = node, with_grad, stage is Stage.DECODE
            self._enter_span(entered, phase, identity, (node, training, with_grad, opens))
            if entered.phase is not None:
                if self._steps.samples < 0:
                    self._read_batch(node, module, args, kwargs)
                if tokens:
                    now, recorded = self._clock.now(), self._ledger.recording
                    self.tokens.add(now, node.path, module, tokens, with_grad, recorded)
        entered.module = node, module
        modules.append(entered)
        self._collector.enter(entered, node)
        return entered

    def backward_entered(self) -> _Entered:
        entered = _Entered()
        entered.is_backward = True
        self._enter_span(entered, "backward", None)
        self._thread.in_backward += 1
        return entered

    def loader_entered(self, loader: Any) -> _Entered:
        self._setup.loader_starts(loader)
        entered = _Entered()
        self._enter_span(entered, "data", "start")
        return entered

    def left(self, entered: _Entered | None) -> None:
        if entered is None:
            return
        if entered.module is not None:
            self._collector.leave(entered)
            # An interrupt may have kept an inner module from leaving.
            modules = self._thread.modules
            while modules and modules.pop() is not entered:
                pass
        elif entered.is_backward:
            self._thread.in_backward -= 1
        if entered.phase is not None:
            self._leave_span(entered)

    def label_entering(self, label: Any, name: str, optimizer: Any) -> bool:
        """Whether torch's profiler is running."""
        entered = self._open_labels[id(label)] = _Entered()
        if optimizer is not None:
            entered.optimizer = self._steps.number_of(optimizer)
            if entered.optimizer > self._optimizers_noted:
                self._optimizers_noted = entered.optimizer
                self._setup.optimizer_steps(optimizer)
        phase = phase_of_name(name)
        if phase == "optimizer" or phase == "data":
            self._enter_span(entered, phase, name)
        self._collector.enter(entered, name, label)
        entered.started = perf_counter_ns() - self._clock.origin
        return entered.handle is not None

    def label_left(self, label: Any) -> None:
        entered = self._open_labels.pop(id(label), None)
        if entered is None or entered.what is None:
            return
        self._count_label(entered, perf_counter_ns() - self._clock.origin)
        self._collector.leave(entered, label)
        if entered.phase is not None:
            self._leave_span(entered)

    def mark_step(self) -> None:
        with self.lock:
            if self._finished or not self._drives():
                return
            now = self._clock.now()
            phase = self._ledger.phase or "other"
            self._ledger.end(now)
            self._steps.mark(now, recorded_so_far=not self._ledger.unrecorded_ns)
            now = self._step_ended(now)
            self._begin_span(self._ledger.stratum(("marked", phase), phase), now)

    def compile_started(self) -> None:
        self._compiling = ExitStack()
        self._compiling.enter_context(self._collector.compiling())
        self._compiling.callback(self._count_compile, self._clock.now())

    def compile_ended(self) -> None:
        if self._compiling is not None:
            self._sampler.forget_growth()
            self._compiling.close()
            self._compiling = None

    def on_timer(self, frame: FrameType | None) -> None:
        if self._compiling is not None or not self.lock.acquire(blocking=False):
            return
        try:
            now = self._clock.now()
            if not self._finished and now >= self._sampler.due:
                self._sampler.on_timer(now, frame)
                self.ignores_modules = self._in_a_pass() and not self._collector.running
        finally:
            self.lock.release()

    def finish(self, now: int) -> None:
        self._finished = True
        self._ledger.end(now)
        for entered in list(self._open_labels.values()):
            self._count_label(entered, now)

    def _count_label(self, entered: _Entered, now: int) -> None:
        name = str(entered.what)
        if (totals := self.labels.get(name)) is None:
            if entered.what is None or len(self.labels) >= _MOST_LABELS:
                return
            totals = self.labels[name] = [0, 0]
        totals[0] += 1
        totals[1] += now - entered.started

    def _read_batch(self, node: ModuleNode, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if (reader := self._readers.get(node)) is None:
            reader = self._readers[node] = BatchReader(model)
        self._steps.takes_in(*reader.read(args, kwargs))
        self._learning = None
        if reader.watches:
            self._learning = reader
            self._learn_batch(reader, model, args)

    def _learn_batch(self, reader: BatchReader, layer: torch.nn.Module, args: Any) -> None:
        if samples := reader.learn(layer, args):
            self._steps.samples, self._learning = samples, None

    def _count_compile(self, started: int) -> None:
        if self._driver is threading.current_thread():
            length = self._clock.now() - started
            self.compile_ns += length
            self._clock.skip(length)
            self._steps.note_compilation()

    def _drives(self) -> bool:
        if threading.get_ident() == self._driver_id:
            return True
        current = threading.current_thread()
        self._sampler.shared |= self._driver_id is not None
        if current is not self._owner:
            self.saw_other_threads = True
            taken = self._driver_id is not None and self._driver.is_alive()
            if taken or self._collector.follows_one_thread:
                return False
        self._driver, self._driver_id = current, threading.get_ident()
        self._sampler.driver = threading.get_native_id()
        self._spans.clear()
        return True

    # The two methods below run several times in every step, and make as few calls as they can.

    def _enter_span(
        self,
        entered: _Entered,
        phase: str,
        identity: Hashable,
        call: tuple[ModuleNode, bool, bool, bool] | None = None,
    ) -> None:
        with self.lock:
            if self._finished or not (threading.get_ident() == self._driver_id or self._drives()):
                return
            spans, steps, ledger = self._spans, self._steps, self._ledger
            if spans and phase not in _MAY_NEST.get(spans[-1].phase or "", ()):
                return
            now = perf_counter_ns() - self._clock.origin
            if ledger.span is not None and phase in ("data", "forward"):
                ledger.span.graph_phase = "forward"
            if spans and ledger.current is spans[-1].strata[0] and ledger.phase == "optimizer":
                # Only now does it show that the optimizer began by running a closure.
                ledger.current = ledger.stratum((ledger.current, "closure"), "other")
            ledger.end(now)
            if self._sampler.awaits_safe_point:
                now = self._sampler.between_spans(now)
            if phase == "backward":
                steps.backward_begins()
            elif phase == "forward" and call:
                # A closure may be called many times, but a step can end before its first call.
                may_end = not spans or not spans[-1].has_called_a_model
                if spans:
                    spans[-1].has_called_a_model = True
                if steps.model_begins(now, *call, may_end):
                    now = self._step_ended(now)
            elif phase == "data" and steps.fetch_begins(now, not spans):
                now = self._step_ended(now)
            # Prompts are few, so the first, which is always recorded, must stand for the others.
            key = phase, identity, None if call and call[3] else self._previous_phase
            if (part := self._parts.get(key)) is None:
                part = self._parts[key] = _Part()
            if part.step != ledger.step:
                part.step, part.repeats = ledger.step, 0
            elif part.repeats < _MOST_REPEATS:
                part.repeats += 1
            if part.repeats == len(part.strata):
                span = ledger.stratum((part, part.repeats), phase)
                part.strata.append((span, ledger.stratum((span, "other"), "other")))
            entered.phase, entered.strata = phase, part.strata[part.repeats]
            spans.append(entered)
            if ledger.recording:
                self._begin_span(entered.strata[0], now)
            else:
                ledger.current, ledger.since = entered.strata[0], now
                self.ignores_modules = phase != "optimizer"

    def _leave_span(self, entered: _Entered) -> None:
        with self.lock:
            spans, ledger = self._spans, self._ledger
            if self._finished or entered not in spans:
                return
            while spans.pop() is not entered:
                pass
            now = perf_counter_ns() - self._clock.origin
            ledger.end(now)
            if self._sampler.awaits_safe_point:
                now = self._sampler.between_spans(now)
            phase = self._previous_phase = entered.phase
            if entered.optimizer:
                if self._steps.optimizer_ended(now, entered.optimizer):
                    now = self._step_ended(now)
            elif phase != "optimizer" and phase != "data":
                self.last_pass_ended = now
                ledger.graph_phase = "forward" if phase == "backward" else "loss"
            span, following = entered.strata
            # Until its backward pass, what a closure does is not the optimizer's work.
            if (
                spans
                and (outer := spans[-1].phase)
                and (outer != "optimizer" or phase == "backward")
            ):
                self._begin_span(ledger.stratum((span, outer), outer), now)
            elif ledger.recording:
                self._begin_span(following, now)
            else:
                ledger.current, ledger.since = following, now
                self.ignores_modules = False

    def _step_ended(self, now: int) -> int:
        self._clock.step_ended(self._steps.guesses)
        return self._sampler.on_step(now)

    def _begin_span(self, stratum: Stratum, now: int) -> None:
        ledger = self._ledger
        ledger.begin(stratum, now)
        if ledger.span is not None:
            self._collector.mark(ledger.span, self._sampler.driver, now)
        self.ignores_modules = self._in_a_pass() and not self._collector.running

    def _in_a_pass(self) -> bool:
        return bool(self._spans) and self._spans[-1].phase != "optimizer"


for _method in (
    Tracker.module_entered,
    Tracker.backward_entered,
    Tracker.loader_entered,
    Tracker.left,
    Tracker.label_entering,
    Tracker.label_left,
    Tracker.mark_step,
):
    hidden_from_compiler(_method)
