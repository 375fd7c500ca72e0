"""Keeps glibc from handing large tensors back to the system on every step."""

from typing import Any

from dlprof_jupyter.machine.allocator import keep_memory, keeps_memory
from dlprof_jupyter.optimization.changes import Changes
from dlprof_jupyter.optimization.remedy import Footprint, NotApplicable, Remedy, Stage
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.torch_compat.cpu_allocator import allocates_with_glibc


class Allocator(Remedy):
    name = "allocator"
    summary = "Freed memory is kept instead of being faulted in again; only a restart undoes this."
    stage = Stage.PROCESS
    needs_model = False
    # How many pages a step faults in is the luck of each process's heap.
    steadies_times = True
    lasting_effect = (
        "The allocator settings stay in force until the process is restarted. Outside the main "
        "thread they keep tensors under 64 MiB, or all if Python starts with MALLOC_ARENA_MAX=1."
    )

    def plan(self, subject: Subject, survey: Survey) -> bool:
        if not allocates_with_glibc():
            raise NotApplicable(
                "these settings are glibc's, and tensors come from another allocator"
            )
        if keeps_memory():
            raise NotApplicable("this process keeps its memory already")
        return True

    def apply(self, subject: Subject, artifact: Any, changes: Changes) -> None:
        keep_memory()

    def cost(self, before: Footprint, after: Footprint) -> str:
        return (
            f"With the allocator settings the process holds {after.resident_bytes / 1e6:,.0f} MB "
            f"between steps, against {before.resident_bytes / 1e6:,.0f} MB. Undoing them needs a "
            "restart."
        )
