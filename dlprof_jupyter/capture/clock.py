"""The run's clock, which stands still while the profiler does its own work."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter_ns

import numpy as np

from dlprof_jupyter.machine.meters import process_cpu_ns, process_usage

# The first step makes the optimizer's state, and the second is the first to hold it throughout.
_UNSETTLED_STEPS = 2


def _median_rate(totals: dict[int, float]) -> float:
    """From running totals by step. Each stretch between two counts for as many steps as it has."""
    lengths = np.diff(list(totals))
    rates = np.diff(list(totals.values())) / lengths
    order = rates.argsort()
    return float(rates[order][lengths[order].cumsum().searchsorted(lengths.sum() / 2)])


class Clock:
    """Nanoseconds of wall and CPU time, and the system's running totals, since it was made."""

    def __init__(self, read_meters: Callable[[], dict[str, float]]) -> None:
        self.paused_ns = 0
        self.is_paused = False
        self._read_meters = read_meters
        self._meter_origins = read_meters()
        self._after_step: dict[int, dict[str, float]] = {}
        self._cpu_origin = process_cpu_ns()
        self.origin = perf_counter_ns()

    def now(self) -> int:
        return perf_counter_ns() - self.origin

    def cpu_ns(self) -> int:
        return process_cpu_ns() - self._cpu_origin

    def totals(self) -> dict[str, float]:
        return self._since_start(self._read_meters())

    def step_ended(self, steps: int) -> None:
        """Looks at the first steps, and then eight times while their number doubles."""
        if steps >= _UNSETTLED_STEPS and not steps % (1 << (steps >> 4).bit_length()):
            self._after_step[steps] = self._since_start(process_usage())

    def typical_step(self, steps: int) -> dict[str, float]:
        """Medians over the steps, so that neither a one-off burst nor a slow start counts."""
        looks = sorted(number for number in self._after_step if number <= steps)
        return {
            f"step_{name}": _median_rate({look: self._after_step[look][name] for look in looks})
            for name in ("page_faults", "system_ms")
            if len(looks) > 1 and name in self._after_step[looks[0]]
        }

    def skip(self, ns: int) -> None:
        """Take wall time that is reported apart off the clock."""
        self.origin += ns

    @contextmanager
    def paused(self, since: int) -> Iterator[None]:
        """Afterwards the clock goes on from `since`."""
        self.is_paused = True
        cpu, before, collecting = process_cpu_ns(), self._read_meters(), gc.isenabled()
        # Reading events makes many objects and no cycles; collecting would triple the time.
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                # Otherwise the user's code would soon pay for looking through what we made.
                gc.collect(1)
                gc.enable()
            for name, reading in self._read_meters().items():
                if name in before and name in self._meter_origins:
                    self._meter_origins[name] += reading - before[name]
            self._cpu_origin += process_cpu_ns() - cpu
            length = self.now() - since
            self.paused_ns += length
            self.skip(length)
            self.is_paused = False

    def _since_start(self, readings: dict[str, float]) -> dict[str, float]:
        origins = self._meter_origins
        return {
            name: max(0, now - origins[name]) for name, now in readings.items() if name in origins
        }
