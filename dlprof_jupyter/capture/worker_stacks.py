"""Stacks from inside forked DataLoader workers, passed back through shared memory."""

import mmap
import threading
import time

import msgspec

from dlprof_jupyter.capture.data_stacks import DataStacks, Split, inside_fetch
from dlprof_jupyter.capture.stack_sampler import StackSampler
from dlprof_jupyter.capture.stacks import Place, Stack, StackReader

# Each worker appends to a slot of its own, so none waits for another. Unused pages cost nothing.
_SLOTS, _SLOT_BYTES = 32, 1 << 19
_HAS_ENDED = 0
_Look = tuple[list[tuple[str, str, str, int]], int]


class WorkerStacks:
    """The first workers of a recording each look at themselves, until it ends or a slot is full."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._workers = 0
        self._slot: int | None = None

    def before_fork(self, is_worker: bool) -> None:
        self._slot = None
        if is_worker and self._workers < _SLOTS:
            if self._memory is None:
                self._memory = mmap.mmap(-1, 1 + _SLOTS * _SLOT_BYTES)
            self._slot, self._workers = self._workers, self._workers + 1

    def start_in_child(self) -> None:
        if self._memory is not None and self._slot is not None:
            _Worker(self._memory, _start_of(self._slot)).sampler.start()

    def close(self) -> Split:
        stacks, memory, self._memory = DataStacks(), self._memory, None
        if memory is not None:
            with memory:
                memory[_HAS_ENDED] = 1
                for start in map(_start_of, range(self._workers)):
                    written = memory[start : memory.find(b"\0", start)]
                    # The last line may be half written.
                    for line in written.split(b"\n")[:-1]:
                        places, ns = msgspec.json.decode(line, type=_Look)
                        stacks.add(tuple(Place(*place) for place in places), ns)
        return stacks.split()


class _Worker:
    def __init__(self, memory: mmap.mmap, start: int) -> None:
        self._memory, self._next, self._end = memory, start, start + _SLOT_BYTES
        self._threads, self._started = (threading.get_ident(),), time.perf_counter_ns()
        self.sampler = StackSampler(self, StackReader(), self._write)

    def threads(self) -> tuple[int, ...]:
        return self._threads

    def now(self) -> int:
        return time.perf_counter_ns() - self._started

    def phase(self) -> str:
        return "data"

    def has_moved_on(self) -> bool:
        return False

    def _write(self, stack: Stack, _: str, ns: int) -> None:
        places = [(one.module, one.function, one.file, one.line) for one in inside_fetch(stack)]
        line = msgspec.json.encode((places, ns)) + b"\n" if places else b""
        end = self._next + len(line)
        if self._memory[_HAS_ENDED] or end >= self._end:
            self.sampler.stop()
        else:
            self._memory[self._next : end], self._next = line, end


def _start_of(slot: int) -> int:
    return 1 + slot * _SLOT_BYTES
