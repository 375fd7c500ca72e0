"""The number of threads that each operator uses."""

import torch

from dlprof_jupyter.machine.cores import count_cores
from dlprof_jupyter.machine.topology import read_topology
from dlprof_jupyter.optimization.changes import Changes
from dlprof_jupyter.optimization.remedy import NotApplicable, Remedy, Stage
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.threads.settings import apply_threads
from dlprof_jupyter.trials.timing import block_ms

# A race decides afterwards, so a count need only be level to be worth one.
_LEVEL = 1.03


class ThreadCount(Remedy):
    name = "threads"
    summary = "Each operator of this process uses this many threads."
    stage = Stage.PROCESS
    needs_model = False

    def plan(self, subject: Subject, survey: Survey) -> int:
        current, usable = torch.get_num_threads(), count_cores().usable
        if current == usable == 1:
            raise NotApplicable("there is only one core")
        try:
            times = {count: _step_ms(subject, count) for count in dict.fromkeys((current, usable))}
            count = usable
            while count > 1 and (count >= current or times[count] <= _LEVEL * min(times.values())):
                count //= 2
                times[count] = times.get(count) or _step_ms(subject, count)
        finally:
            torch.set_num_threads(current)
        now = times.pop(current)
        if times[best := min(times, key=times.__getitem__)] > _LEVEL * now:
            raise NotApplicable(f"the step is fastest on the {current} that it has")
        return best

    def everything(self, subject: Subject) -> int:
        return read_topology().fast_cores

    def in_code(self, subject: Subject, settings: int) -> int:
        return settings

    def apply(self, subject: Subject, artifact: int, changes: Changes) -> None:
        before = torch.get_num_threads()
        apply_threads(artifact)
        # A count that the user has set since then stays.
        changes.callback(lambda: torch.get_num_threads() == artifact and apply_threads(before))


def _step_ms(subject: Subject, threads: int) -> float:
    torch.set_num_threads(threads)
    return block_ms(subject.step)
