"""Runs a script as CUDA would, and writes its trace: the truth for a what-if. Times are in us."""

import json
from collections import defaultdict

from support.files import event

CALL, LATENCY = 5, 3


class Executor:
    """`faster` divides kernels' times by name. `stated` adds the `cuda_sync` records."""

    def __init__(self, faster=None, queue=1024, stated=False, prefix="cuda"):
        self.faster, self.queue, self.stated, self.prefix = faster or {}, queue, stated, prefix
        self.now, self.thread, self.number = 0, 1, 0
        self.events, self.queued, self.marks, self.steps = [], [], {}, []
        self.free = defaultdict(int)

    def python(self, us):
        self.now += us

    def launch(self, name, *times, stream=7, device=0, call="LaunchKernel", seen=True, stall=0):
        """One operator with one call, which launches a kernel for each time."""
        self.python(12)
        began = self.now
        self.python(4)
        room = sorted(self.queued)[-self.queue] if len(self.queued) >= self.queue else 0
        self._call(call, max(room, self.now + stall), seen)
        for us in times:
            self._run(name, us, "kernel", device, stream)
        self.python(3)
        self.events.append(event(f"op::{name}", began, self.now - began, tid=self.thread))

    def copy(self, us, stream=7):
        """To pageable memory, so the call returns when the copy is done."""
        began = self.now
        self.number += 1
        self.python(CALL)
        self._run("Memcpy DtoH (Device -> Pageable)", us, "gpu_memcpy", 0, stream)
        self.now = self.free[0, stream] + CALL
        self._note("MemcpyAsync", began)

    def record(self, mark, stream=7):
        self._call("EventRecord")
        self.marks[mark] = self.free[0, stream], stream, self.number

    def wait(self, mark, stream=7):
        if mark in self.marks:
            self._call("StreamWaitEvent")
            self.free[0, stream] = max(self.free[0, stream], self.marks[mark][0])
            self._state("Stream Wait Event", stream, mark)

    def sync(self, stream=None, mark=None):
        if mark in self.marks:
            self._call("EventSynchronize", self.marks[mark][0])
            self._state("Event Sync", -1, mark)
        elif stream:
            self._call("StreamSynchronize", self.free[0, stream])
            self._state("Stream Sync", stream)
        elif mark is None:
            self._call("DeviceSynchronize", max(self.free.values()))

    def run(self, script, steps):
        for step in range(steps):
            began = self.now
            script(self, step)
            self.python(10)
            self.steps.append(self.now - began)
            self.events.append(
                event(f"ProfilerStep#{step}", began, self.steps[-1], "user_annotation")
            )
        return self

    def write(self, path, since_step=0):
        """As if recording began at that step: earlier kernels that still run have no launch."""
        since = event("", sum(self.steps[:since_step]), 0)["ts"]
        kept = [one for one in self.events if one["ts"] >= since]
        path.write_text(json.dumps({"traceEvents": kept}))
        return path

    def _call(self, name, until=0, seen=True):
        began, self.now = self.now, max(self.now, until) + CALL
        self.number += 1
        if seen:
            self._note(name, began)

    def _note(self, name, began):
        kind = "cuda_driver" if self.prefix == "cu" else "cuda_runtime"
        place = began, self.now - began, kind, self.thread
        self.events.append(event(self.prefix + name, *place, correlation=self.number))

    def _run(self, name, us, kind, device, stream):
        start = max(self.now + LATENCY, self.free[device, stream] + 1)
        us /= self.faster.get(name, 1)
        self.free[device, stream] = start + us
        self.queued.append(start + us)
        self.events.append(event(name, start, us, kind, stream, device, correlation=self.number))

    def _state(self, name, stream, mark=None):
        _, awaited, number = self.marks.get(mark, (0, -1, -1))
        details = {"wait_on_stream": awaited, "wait_on_cuda_event_record_corr_id": number}
        if self.stated:
            place = self.now, 0, "cuda_sync", stream, 0
            self.events.append(event(name, *place, correlation=self.number, **details))
