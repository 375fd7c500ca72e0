"""The fastest kernel for each product, and faster ones for the operators around them."""

from typing import Any

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.native.loading import library, obstacle
from dlprof_jupyter.optimization.changes import Changes
from dlprof_jupyter.optimization.remedy import NotApplicable, Remedy, Stage
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares


class TunedKernels(Remedy):
    name = "tuned_kernels"
    summary = "In this process, products and some other operators take their fastest kernel."
    stage = Stage.STEP
    needs_model = False
    acts_on_process = True
    saves = Shares(products=0.12, convolutions=0.05, norms_and_pooling=0.4, other=0.1)

    def plan(self, subject: Subject, survey: Survey) -> bool:
        if words := obstacle("kernels"):
            raise NotApplicable(words)
        return True

    def apply(self, subject: Subject, artifact: Any, changes: Changes) -> None:
        if (kernels := library("kernels")) is None:
            raise ArgumentError(f"{self.name} cannot be applied: {obstacle('kernels')}.")
        changes.callback(kernels.operators.take_over, False)
        kernels.operators.take_over(True)
