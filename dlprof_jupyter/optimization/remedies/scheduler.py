"""The operator scheduler, for models with branches that can run side by side."""

from typing import Any

import torch

from dlprof_jupyter.optimization.remedies.compile import Compile
from dlprof_jupyter.optimization.remedy import NotApplicable
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares

_WIDE_ENOUGH = 1.4


class Scheduler(Compile):
    name = "scheduler"
    summary = "Branches run side by side."
    backend, takes_blocks = "dlprof", False
    stacks_on, outdone_by = (), None
    saves = Shares(other=0.3)

    def plan(self, subject: Subject, survey: Survey) -> Any:
        if torch.get_num_threads() < 2:
            raise NotApplicable("there is only one thread to share out")
        if survey.width < _WIDE_ENOUGH:
            raise NotApplicable(f"the graph is nearly a chain (width {survey.width:.2f})")
        return super().plan(subject, survey)
