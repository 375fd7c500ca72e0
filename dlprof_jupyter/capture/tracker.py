"""Follows the running code: which phase it is in, which module, and which step."""

import threading
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from dlprof_jupyter.analysis.events import ModuleNode, phase_of_name
from dlprof_jupyter.capture.clock import Clock
from dlprof_jupyter.capture.collector import Collector, OpenRange
from dlprof_jupyter.capture.data_stacks import IN_PROCESS_FETCH
from dlprof_jupyter.capture.ledger import Ledger
from dlprof_jupyter.capture.module_paths import ModulePaths
from dlprof_jupyter.capture.sampler import Sampler
from dlprof_jupyter.capture.setup_notes import SetupNotes
from dlprof_jupyter.capture.step_finder import StepFinder
from dlprof_jupyter.torch_compat.call_context import hidden_from_compiler

# Which phases may interrupt which: an optimizer runs closures, and a module may train another.
_MAY_NEST = {
    "optimizer": ("data", "forward", "loss", "backward"),
    "forward": ("backward", "optimizer"),
}
_MOST_REPEATS = 8
_MOST_LABELS = 10_000


@dataclass(eq=False, slots=True)
class _Entered:
    """Something that was entered and is yet to be left."""

    phase: str | None = None
    """Set if it began a span."""
    key: Hashable = None
    opened: OpenRange | None = None
    module: tuple[ModuleNode, torch.nn.Module] | None = None
    optimizer: int | None = None
    started: int = 0
    is_backward: bool = False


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
        self.compile_ns = self.last_pass_ended = 0
        self.saw_other_threads = False
        self.lock = threading.RLock()
        self._clock, self._ledger, self._steps = clock, ledger, steps
        self._collector, self._sampler, self._paths = collector, sampler, paths
        self._setup = setup
        self._owner = self._driver = threading.current_thread()
        self._driver_id: int | None = None
        self._spans: list[_Entered] = []
        self._previous_phase: str | None = None
        self._repeats: dict[Hashable, int] = {}
        self._graph_phase = "forward"
        self._thread = _ThreadState()
        self._open_labels: dict[int, _Entered] = {}
        self._compiling: ExitStack | None = None
        self._finished = False

    def begin(self) -> None:
        with self.lock:
            self._sampler.begin()
            self._begin_span("start", "other", 0)

    def module_entered(self, module: torch.nn.Module) -> _Entered | None:
        state = self._thread
        caller = state.modules[-1].module if state.modules else None
        if caller and caller[0].compiled:
            return None
        if caller is None and state.in_backward:
            node = self._paths.node_run_again(module)
        else:
            node = self._paths.node_of(module, caller)
        entered = _Entered(module=(node, module))
        if caller is None and not state.in_backward:
            training, with_grad = module.training, torch.is_grad_enabled()
            self._setup.modes[node, training, with_grad] = None
            phase = "loss" if node.is_loss else "forward"
            self._enter_span(entered, phase, (node, with_grad), node, training and with_grad)
        state.modules.append(entered)
        entered.opened = self._collector.enter(node)
        return entered

    def backward_entered(self) -> _Entered:
        entered = _Entered(is_backward=True)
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
        if entered.opened is not None:
            self._collector.leave(entered.opened)
            # An interrupt may have kept an inner module from leaving.
            modules = self._thread.modules
            while modules and modules.pop() is not entered:
                pass
        elif entered.is_backward:
            self._thread.in_backward -= 1
        if entered.phase is not None:
            self._leave_span(entered)

    def label_entering(self, label: Any, name: str, optimizer: Any) -> None:
        entered = self._open_labels[id(label)] = _Entered()
        if optimizer is not None:
            entered.optimizer = id(optimizer)
            self._setup.optimizer_steps(optimizer)
        if (phase := phase_of_name(name)) in ("data", "optimizer") and phase:
            self._enter_span(entered, phase, name)
            if name == IN_PROCESS_FETCH:
                self._setup.data.start()
        entered.opened = self._collector.enter(name, label)
        entered.started = self._clock.now()

    def label_left(self, label: Any) -> None:
        entered = self._open_labels.pop(id(label), None)
        if entered is None or entered.opened is None:
            return
        self._count_label(entered, self._clock.now())
        self._collector.leave(entered.opened, label)
        if entered.phase is not None:
            self._leave_span(entered)

    def mark_step(self) -> None:
        with self.lock:
            if self._finished or not self._drives():
                return
            now = self._clock.now()
            phase = self._ledger.phase or "other"
            now = self._end_span(now)
            self._steps.mark(now, recorded_so_far=not self._ledger.unrecorded_ns)
            now = self._step_ended(now)
            self._begin_span(("marked", phase), phase, now)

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
                self._update_shortcut()
        finally:
            self.lock.release()

    def finish(self, now: int) -> None:
        self._finished = True
        self._ledger.end(now)
        for entered in list(self._open_labels.values()):
            self._count_label(entered, now)

    def _count_label(self, entered: _Entered, now: int) -> None:
        name = str(entered.opened.what) if entered.opened else None
        if name is not None and (name in self.labels or len(self.labels) < _MOST_LABELS):
            totals = self.labels.setdefault(name, [0, 0])
            totals[0] += 1
            totals[1] += now - entered.started

    def _count_compile(self, started: int) -> None:
        if self._driver is threading.current_thread():
            length = self._clock.now() - started
            self.compile_ns += length
            self._clock.skip(length)
            self._steps.compiled = True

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

    def _enter_span(
        self,
        entered: _Entered,
        phase: str,
        identity: Hashable,
        model: ModuleNode | None = None,
        trainable: bool = False,
    ) -> None:
        with self.lock:
            if self._finished or not self._drives():
                return
            spans, steps = self._spans, self._steps
            if spans and phase not in _MAY_NEST.get(spans[-1].phase or "", ()):
                return
            now = self._clock.now()
            if phase in ("data", "forward") and self._ledger.span is not None:
                self._ledger.span.graph_phase = "forward"
            now = self._end_span(now)
            if phase == "backward":
                steps.backward_begins()
            elif phase in ("data", "forward") and steps.input_begins(
                now, model, trainable, may_end=not spans
            ):
                now = self._step_ended(now)
            role = (phase, identity, self._previous_phase)
            repeat = self._repeats[role] = min(self._repeats.get(role, 0) + 1, _MOST_REPEATS)
            entered.phase, entered.key = phase, (role, repeat)
            spans.append(entered)
            self._begin_span(entered.key, phase, now)

    def _leave_span(self, entered: _Entered) -> None:
        with self.lock:
            spans = self._spans
            if self._finished or entered not in spans:
                return
            del spans[spans.index(entered) :]
            now = self._end_span(self._clock.now())
            phase = self._previous_phase = entered.phase
            if phase in ("forward", "loss", "backward"):
                self.last_pass_ended = now
                self._graph_phase = "forward" if phase == "backward" else "loss"
            if entered.optimizer is not None and self._steps.optimizer_ended(
                now, entered.optimizer
            ):
                now = self._step_ended(now)
            outer = spans[-1].phase if spans else None
            # Until its backward pass, what a closure does is not the optimizer's work.
            if outer is None or (outer == "optimizer" and phase != "backward"):
                outer = "other"
            self._begin_span((entered.key, outer), outer, now)

    def _end_span(self, now: int) -> int:
        self._ledger.end(now)
        return self._sampler.between_spans(now) if self._sampler.awaits_safe_point else now

    def _step_ended(self, now: int) -> int:
        self._repeats.clear()
        self._clock.step_ended(len(self._steps))
        return self._sampler.on_step(now)

    def _begin_span(self, key: Hashable, phase: str, now: int) -> None:
        ledger = self._ledger
        ledger.begin(key, phase, now, self._graph_phase)
        if ledger.span is not None:
            self._collector.mark(ledger.span, self._sampler.driver, now)
        self._update_shortcut()

    def _update_shortcut(self) -> None:
        inside_a_pass = bool(self._spans) and self._spans[-1].phase != "optimizer"
        self.ignores_modules = inside_a_pass and not self._collector.running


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
