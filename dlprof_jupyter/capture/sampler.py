"""Decides what is recorded: a short run whole, and windows spread over a long one."""

import math
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from dlprof_jupyter.base.interrupts import interrupts_deferred
from dlprof_jupyter.capture.aggregator import Aggregator
from dlprof_jupyter.capture.clock import Clock
from dlprof_jupyter.capture.collector import Collector
from dlprof_jupyter.capture.ledger import Ledger
from dlprof_jupyter.capture.library_log import count_lines
from dlprof_jupyter.capture.loop_detector import LoopDetector
from dlprof_jupyter.capture.safe_points import SafePoints, is_importing, position_of
from dlprof_jupyter.capture.step_finder import StepFinder
from dlprof_jupyter.machine.memory import used_bytes
from dlprof_jupyter.torch_compat.device_work import is_capturing_a_cuda_graph, wait_for_gpus

_MS = 1_000_000

# A run is recorded whole up to this many events; to finish its first steps, several times as many.
WHOLE_EVENTS = 40_000
_FIRST_STEPS, _OVERDRAFT = 3, 5
# After this many steps, a loop whose reading takes more than this share gets a part of that.
_MANY_STEPS, _CHEAP_READING, _PART_FOR_SMALL_STEPS = 10, 0.05, 0.2
# torch needs about 4 kB an event while it stops, so it is stopped and read this often.
_CHUNK_EVENTS = 15_000
_WINDOW_EVENTS = 1_000
# The share of the time that reading windows may take: in a long run, and at most after a grant.
_DUTY, _MOST_DUTY, _GRANT_NS = 0.003, 0.01, 50 * _MS
# A kind of span with no sample gets a window once it has taken this share of the time.
_UNSAMPLED = 0.003
# Long spans are looked for until this many have been recorded.
_LONG_SAMPLES = 3
# With no step in sight for this long, the timer takes over.
_PATIENCE_NS = 150 * _MS
# Another thread may never leave its operators. It is cut short after this time and growth.
_LIMITS_BESIDE_THREADS = (400 * _MS, 16 << 20)
# Our own thread is cut short only in a loop, once memory has grown as by a chunk of events.
# If it was tensors that had grown, more is asked for the next time.
_LEAST_GROWTH, _MOST_GROWTH = 6 << 20, 96 << 20


class Sampler:
    def __init__(
        self,
        full: bool,
        clock: Clock,
        ledger: Ledger,
        steps: StepFinder,
        collector: Collector,
        aggregator: Aggregator,
    ) -> None:
        self.driver = threading.get_native_id()
        """The thread whose spans the ledger follows."""
        self.due = _PATIENCE_NS
        """When `on_timer` should next be called."""
        self.whole_until: int | None = None
        self.failure: Exception | None = None
        self.was_blocked = self.was_cut = False
        self.shared = False
        """Whether more than one thread runs models."""
        self.safe_points, self.loops = SafePoints(), LoopDetector()
        self.awaits_safe_point = False
        """Whether recording should go on as soon as it can."""
        self._full, self._clock, self._ledger = full, clock, ledger
        self._unbroken = full or collector.tracks_memory
        """A peak of memory can come at any time."""
        self._steps, self._collector, self._aggregator = steps, collector, aggregator
        self._owner = threading.get_ident()
        self._events = self._window_events = 0
        self._events_per_step: float | None = None
        self._events_per_ns = 0.0
        self._opened = self._chunk_steps = 0
        self._opened_bytes, self._growth_to_cut = (0, 0), _LEAST_GROWTH
        self._window_steps = 0
        self._next_window = self._earliest_window = 0.0
        self._window_began_paused = 0
        self._step_ns = 0.0
        self._last_step = 0
        self._has_just_opened = False
        # The user's generator must not be drawn from.
        self._random = random.Random()
        self._rested_at_step = self._windows_ns = self._hunts_ns = 0
        self._window_at_step: int | None = None
        self._hunts: set[int] = set()
        self._hunting = False

    @property
    def lead_ns(self) -> int:
        """How long before it is due the timer starts asking, to know a loop by then."""
        return 60 * _MS if self._collector.running and not self._full else 0

    def begin(self) -> None:
        with self._paused(0):
            self._open(0)

    def on_step(self, now: int) -> int:
        """Called between two spans, when a step has ended. Gives the time to go on from."""
        ledger, last_ns = self._ledger, self._steps.last_ns
        ledger.step += 1
        self._step_ns = last_ns if last_ns > 0.9 * self._step_ns else 0.9 * self._step_ns
        self._last_step = now
        if not self._collector.running:
            has_reason = ledger.unsampled_ns > _UNSAMPLED * now or ledger.missed or self._hunts
            if (has_reason or now >= self._next_window) and (steps := self._steps_to_record(now)):
                self._window_steps = steps
                now = self._switch(now, sys._getframe(1), record=True)
        else:
            self._chunk_steps += 1
            self._window_steps -= 1
            if self.whole_until is None:
                if self._chunk_is_due(now):
                    now = self._switch(now, sys._getframe(1), record=None)
            elif self._window_steps <= 0 or now - self._opened > 100 * _MS:
                now = self._switch(now, sys._getframe(1), record=False)
        self._steps.recorded = self._collector.running
        is_quick = self._collector.running or 3 * self._step_ns < _PATIENCE_NS
        self.due = now + (_PATIENCE_NS if is_quick else self._step_is_overdue_ns)
        return now

    def _steps_to_record(self, now: int) -> int:
        ledger = self._ledger
        steps = max(1, round(_WINDOW_EVENTS / (self._events_per_step or 1e9)))
        if now >= self._next_window and self._window_at_step is None:
            # By time alone, windows would beat with a period, and mostly follow its longest step.
            since = ledger.step - self._rested_at_step
            self._window_at_step = ledger.step + self._random.randint(0, since // 2)
        is_drawn = self._window_at_step is not None and (
            ledger.step >= self._window_at_step or now > 2 * self._next_window
        )
        if is_drawn or (ledger.unsampled_ns > _UNSAMPLED * now and now >= self._earliest_window):
            return steps
        while ledger.missed:
            long = ledger.missed.pop()
            if len(long.steps) > 2 and long.is_periodic:
                is_affordable = long.hunts < 3 * _LONG_SAMPLES
            else:
                # Guesses share one allowance, since waiting for a core makes many long spans.
                allowance = _GRANT_NS / 2 + 0.05 * long.total_ns
                is_affordable = long.hunts < _LONG_SAMPLES and self._hunts_ns < allowance
            if long.spread.samples < _LONG_SAMPLES and long.total_ns > 0.01 * now and is_affordable:
                long.hunts += 1
                # It may be the first of many, or come again after as many steps as last time.
                self._hunts.add(max(ledger.step, 2 * long.steps[-1] - long.steps[-2:][0]))
        if self._hunts and ledger.step >= min(self._hunts):
            self._hunts = {step for step in self._hunts if step > ledger.step}
            self._hunting = True
            return min(steps, 5)
        return 0

    def between_spans(self, now: int) -> int:
        """Unlike the timer, this comes straight after an operator that held recording up."""
        frame = sys._getframe(1)
        if self.safe_points.outside_operators(frame) and self.safe_points.may_restart():
            now = self._switch(now, frame, record=True)
            self.due = now + self._wait_ns(now)
        return now

    def on_timer(self, now: int, frame: FrameType | None) -> None:
        """Called inside a span, when no step has ended for a while. No `frame`: from our thread."""
        in_a_step = now - self._last_step < self._step_is_overdue_ns
        if not self._collector.running:
            if now >= self._next_window or self._last_step > self._opened:
                if not self.awaits_safe_point:
                    self._window_steps = 0
                self._switch(now, frame, record=True)
        elif self.whole_until is None:
            self._switch(now, frame, record=None)
        else:
            affordable = self._window_events < _OVERDRAFT * WHOLE_EVENTS
            self._switch(now, frame, record=self._window_steps > 0 and in_a_step and affordable)
        is_held_up = self._collector.running and not self.safe_points.outside_operators(frame)
        self.due = now + (0 if is_held_up and not self._full else self._wait_ns(now))

    def _wait_ns(self, now: int) -> int:
        if not self._collector.running:
            wait = max(self._next_window - now, 20 * _MS)
        else:
            is_brief = self.whole_until is not None and self._window_steps <= 0
            events = _WINDOW_EVENTS if is_brief else _CHUNK_EVENTS
            wait = min(max(events / (self._events_per_ns or 1e-9), 10 * _MS), _PATIENCE_NS)
        return int(min(wait, 60_000 * _MS))

    def forget_growth(self) -> None:
        """Compiling and importing are Python loops that take memory, but make few events."""
        self.loops, self._opened_bytes = LoopDetector(), used_bytes()

    def before_fork(self, now: int, frame: FrameType) -> bool:
        """Stop, so that the child inherits no profiler. True if `after_fork` should restart."""
        if not self._collector.running or not self._may_stop(now, frame, forced=False):
            return False
        if wait_for_gpus():
            now = self._clock.now()
        with interrupts_deferred(), self._clock.paused(now):
            self._read(now)
        return True

    def after_fork(self, now: int) -> None:
        with interrupts_deferred(), self._paused(now):
            if self.safe_points.may_restart():
                self._open(now)
            else:
                self._wait_for_safe_point(now)

    def finish(self, now: int) -> None:
        with self._clock.paused(now):
            if self._collector.running:
                self._read(now)
            self._ledger.settle()

    @property
    def _step_is_overdue_ns(self) -> int:
        return max(_PATIENCE_NS, int(3 * self._step_ns))

    def _chunk_is_due(self, now: int) -> bool:
        if self._events_per_step is None:
            return self._chunk_steps >= 2
        room: float = _CHUNK_EVENTS
        if not self._unbroken:
            room = min(room, self._budget(now) - self._events)
        return self._chunk_steps * self._events_per_step >= room or now - self._opened > 1000 * _MS

    def _budget(self, now: int) -> float:
        if self._steps.guesses < _MANY_STEPS or self._clock.paused_ns < _CHEAP_READING * now:
            return WHOLE_EVENTS
        return WHOLE_EVENTS * _PART_FOR_SMALL_STEPS

    def _whole_may_go_on(self, now: int) -> bool:
        wants_more_steps = self._ledger.phase is None and self._steps.guesses < _FIRST_STEPS
        overdraft = wants_more_steps or self._ledger.phase not in (None, "other")
        return self._unbroken or self._events < (
            WHOLE_EVENTS * _OVERDRAFT if overdraft else self._budget(now)
        )

    def _switch(self, now: int, frame: FrameType | None, record: bool | None) -> int:
        """Read what is waiting, then record or rest. With None, record while the budget lasts."""
        running = self._collector.running
        if self.failure or is_capturing_a_cuda_graph():
            return now
        if running and not self._may_stop(now, frame, forced=not self._full):
            return now
        outside = self.safe_points.outside_operators(frame)
        if not running and not outside:
            self._begin_window()
            self.awaits_safe_point = True
            return now
        # A GPU would work through the pause unseen, so it catches up first, on the run's clock.
        if wait_for_gpus():
            now = self._clock.now()
        with interrupts_deferred(), self._paused(now):
            try:
                if running:
                    events = self._read(now)
                    if not outside:
                        self._note_cut(events)
                else:
                    self._begin_window()
                wanted = self._whole_may_go_on(now) if record is None else record
                if not wanted:
                    self._rest(now)
                elif outside and self.safe_points.may_restart():
                    self._open(now)
                else:
                    self._wait_for_safe_point(now)
            except Exception as error:
                # A fault of ours must not end the user's run.
                self.failure = error
                self._rest(now)
        return now

    def _note_cut(self, events: int) -> None:
        self.was_cut = True
        if events > 4 * _WINDOW_EVENTS:
            self._ledger.note_cut()
            self._growth_to_cut = _LEAST_GROWTH
        else:
            self._growth_to_cut = min(4 * self._growth_to_cut, _MOST_GROWTH)

    def _begin_window(self) -> None:
        if not self.awaits_safe_point:
            self._window_events, self._window_began_paused = 0, self._clock.paused_ns

    def _may_stop(self, now: int, frame: FrameType | None, forced: bool) -> bool:
        if self._collector.follows_one_thread and threading.get_ident() != self._owner:
            return False
        outside = self.safe_points.outside_operators(frame)
        # Even a thread that is idle now would run unseen while the events are read.
        shared = self.whole_until is None and (self.shared or self._aggregator.saw_other_threads)
        if outside and not shared and not self.safe_points.busy_threads():
            return True
        if outside:
            ns, size = _LIMITS_BESIDE_THREADS
            is_long = now - self._opened > ns
        else:
            is_long, size = self.loops.sees_a_loop, self._growth_to_cut
        if not forced or not is_long:
            return False
        if is_importing(frame):
            self.forget_growth()
            return False
        pairs = zip(used_bytes(), self._opened_bytes, strict=True)
        return any(used - before > size for used, before in pairs)

    def _open(self, now: int) -> None:
        self._opened, self.awaits_safe_point = now, False
        self.forget_growth()
        self._chunk_steps = self._ledger.unsampled_ns = 0
        self._collector.start()
        # The timer is answered between two calls, so lateness is the length of the last one.
        self._ledger.set_recording(True, now, stall_ns=max(0, now - self.due))
        self._has_just_opened = True

    @contextmanager
    def _paused(self, now: int) -> Iterator[None]:
        """Marks and ranges go on only after the pause, so that none of it is inside them."""
        self._has_just_opened = False
        with self._clock.paused(now):
            yield
        if self._has_just_opened:
            if self._ledger.span is not None:
                self._collector.mark(self._ledger.span, self.driver, now)
            self._collector.resume_ranges()

    def _read(self, now: int) -> int:
        busy = {thread: position_of(at) for thread, at in self.safe_points.busy_threads().items()}
        chunk = self._collector.stop(bool(busy), late_ns=self._clock.now() - now)
        self.safe_points.note_stop({event.thread for event in chunk.events}, busy)
        self._ledger.prepare_samples()
        self._aggregator.add(chunk)
        self._ledger.settle()
        count = len(chunk.events) + len(chunk.marks) + count_lines(chunk.log)
        self._events += count
        self._window_events += count
        self._events_per_ns = count / max(1, now - self._opened)
        if self._chunk_steps:
            self._events_per_step = (self._window_events if self.whole_until else count) / (
                self._chunk_steps
            )
        return count

    def _wait_for_safe_point(self, now: int) -> None:
        self.was_blocked |= self._ledger.recording
        self.awaits_safe_point = True
        self._stop_ledger(now)
        self._next_window = self._earliest_window = now + 2 * _MS

    def _stop_ledger(self, now: int) -> None:
        self._ledger.set_recording(False, now)
        self._ledger.settle()
        self._steps.recorded = False

    def _rest(self, now: int) -> None:
        """Windows come about once per 60% of growth in the run, or as often as is cheap."""
        cost = self._clock.paused_ns - self._window_began_paused + self._clock.now() - now
        if self.whole_until is None:
            self.whole_until = now
            cost = cost * _WINDOW_EVENTS // max(self._events, _WINDOW_EVENTS)
        self.awaits_safe_point = False
        self._stop_ledger(now)
        self._earliest_window = now + 5 * cost
        if self._hunting and not self.failure:
            self._hunting, self._hunts_ns = False, self._hunts_ns + cost
            return
        self._windows_ns += cost
        self._rested_at_step, self._window_at_step = self._ledger.step, None
        gap = max(min(0.5 * now, max(cost / _DUTY, 1000 * _MS)), 2 * cost)
        affordable = min((self._windows_ns - _GRANT_NS) / _MOST_DUTY, now + cost / _MOST_DUTY)
        due = max(now + gap * self._random.uniform(0.7, 1.3), affordable)
        self._next_window = math.inf if self.failure else due
