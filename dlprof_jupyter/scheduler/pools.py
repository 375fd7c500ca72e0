"""Runs generated code on persistent threads.

Idle OpenMP threads spin for milliseconds after each parallel operator, the user's loss and
optimizer included, and would fight other threads for the cores. So lanes of one thread run *on*
those OpenMP threads. Wider lanes need teams of their own, and run on Python threads.
"""

import ctypes
import os
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import torch

from dlprof_jupyter.machine.affinity import allowed_cpus
from dlprof_jupyter.machine.topology import read_topology
from dlprof_jupyter.scheduler import policy
from dlprof_jupyter.scheduler.codegen import PassCode, StageCode
from dlprof_jupyter.scheduler.policy import Variant
from dlprof_jupyter.threads.openmp import OpenMp
from dlprof_jupyter.torch_compat.thread_modes import ThreadModes

_LONG_LIVED = 20


class _Job:
    """One stage of one call, with the thread-local state of torch that its lanes need."""

    def __init__(self, stage: StageCode, shared: list[Any]) -> None:
        self.lanes, self.shared = stage.lanes, shared
        self.locks = [threading.Lock() for _ in range(stage.locks)]
        for lock in self.locks:
            lock.acquire()
        self.errors: list[BaseException] = []
        self._modes = ThreadModes()

    def run_elsewhere(self, pool: int) -> None:
        try:
            lane = self.lanes[pool] if pool < len(self.lanes) else None
            if lane is not None:
                self._modes.run(lane, self.shared, self.locks, self.errors)
        except BaseException as error:
            self.errors.append(error)


class _PoolThread:
    def __init__(self, on_siblings: bool) -> None:
        self.jobs: SimpleQueue[tuple[_Job, int, threading.Lock] | None] = SimpleQueue()
        name = "operator pool"
        threading.Thread(target=self._serve, args=(on_siblings,), name=name, daemon=True).start()

    def _serve(self, on_siblings: bool) -> None:
        _initialise_thread()
        siblings = {cpu for core in read_topology().cores for cpu in core.cpus[1:]}
        # It has inherited the caller's mask, which OpenMP may have bound to one core.
        with suppress(OSError, AttributeError):
            os.sched_setaffinity(0, siblings if on_siblings else allowed_cpus())
        while (order := self.jobs.get()) is not None:
            job, pool, done = order
            job.run_elsewhere(pool)
            del job, order
            done.release()


class Pools:
    def __init__(self, openmp: OpenMp) -> None:
        self.openmp = openmp
        self._workers: dict[tuple[int, bool], _PoolThread] = {}
        self._job: _Job | None = None
        self._visits: dict[int, tuple[int, int]] = {}
        """The thread that last served as each member of the team, and how many times in a row."""
        self._entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._as_team_member)

    def run(self, code: PassCode, variant: Variant, inputs: list[Any]) -> Any:
        """Empties `inputs`, so that each can be freed after its last use."""
        shared = inputs + code.blanks
        inputs.clear()
        threads = torch.get_num_threads()
        try:
            for stage in code.stages:
                if len(stage.lanes) == 1 and stage.lanes[0] is not None:
                    stage.lanes[0](shared, [], [])
                    continue
                job = _Job(stage, shared)
                if variant.threads > 1 or variant.sibling or not self._on_team(job, threads):
                    self._on_workers(job, variant)
                if job.errors:
                    raise job.errors[0]
                for index in stage.finished_with:
                    shared[index] = None
        finally:
            self.openmp.use_threads(threads)
        return code.outputs(shared)

    def retire_workers(self) -> None:
        while self._workers:
            self._workers.popitem()[1].jobs.put(None)

    def _on_team(self, job: _Job, threads: int) -> bool:
        """False if OpenMP would not give the threads, as under OMP_THREAD_LIMIT."""
        openmp, lanes = self.openmp, len(job.lanes)
        # Resizing the team ends threads, which is worse than waking a few spare ones.
        size = threads if lanes <= threads <= 2 * policy.IN_PYTHON.most_pools else lanes
        is_complete, self._job = True, job
        try:
            # Python delivers no interrupt between `try` and this call, so the join has its start.
            openmp.start_team(self._entry, None, size)
            is_complete = openmp.team_size() >= lanes
            if is_complete and job.lanes[0] is not None:
                job.lanes[0](job.shared, job.locks, job.errors)
        except BaseException as error:
            job.errors.append(error)
        finally:
            openmp.join_team()
            self._job = None
        return is_complete or bool(job.errors)

    def _as_team_member(self, _: object) -> None:
        member, thread = self.openmp.member(), threading.get_native_id()
        last, visits = self._visits.get(member, (0, 0))
        visits = visits + 1 if last == thread else 1
        self._visits[member] = thread, visits
        if visits == 1:
            _initialise_thread()
        elif visits == _LONG_LIVED:
            # With this extra claim, ctypes keeps the Python thread state instead of making one for
            # each call. It is never freed, so threads that come and go do not get one.
            ctypes.pythonapi.PyGILState_Ensure()
        job = self._job
        if job is not None and self.openmp.team_size() >= len(job.lanes):
            job.run_elsewhere(member)

    def _on_workers(self, job: _Job, variant: Variant) -> None:
        started = []
        try:
            for pool, lane in enumerate(job.lanes):
                if pool and lane is not None:
                    key = pool, pool >= variant.pools
                    if key not in self._workers:
                        self._workers[key] = _PoolThread(on_siblings=key[1])
                    done = threading.Lock()
                    done.acquire()
                    self._workers[key].jobs.put((job, pool, done))
                    started.append(done)
            if job.lanes[0] is not None:
                job.lanes[0](job.shared, job.locks, job.errors)
            while started:
                # Taken and given back, so that waiting again after an interrupt is harmless.
                with started[-1]:
                    started.pop()
        except BaseException as error:
            job.errors.append(error)
            for done in started:
                done.acquire()


def _initialise_thread() -> None:
    """torch sets a thread's count when first asked, and would do so over ours."""
    torch.get_num_threads()
