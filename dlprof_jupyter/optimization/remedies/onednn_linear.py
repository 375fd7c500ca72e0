"""Linear layers in oneDNN, which on some processors multiplies faster than MKL."""

from dlprof_jupyter.optimization.changes import Changes
from dlprof_jupyter.optimization.choosing import handle_layer, large_linears
from dlprof_jupyter.optimization.layers.linear import Linear
from dlprof_jupyter.optimization.remedy import Remedy, some
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares


class OnednnLinear(Remedy):
    name = "onednn_linear"
    summary = "These linear layers run in oneDNN instead of MKL."
    saves = Shares(products=0.1)
    outdone_by = "tuned_kernels"

    def plan(self, subject: Subject, survey: Survey) -> list[str]:
        return some(list(large_linears(subject, survey)), "no large linear layer runs in float32")

    def everything(self, subject: Subject) -> list[str]:
        return subject.paths_of(Linear.is_large)

    def apply(self, subject: Subject, artifact: list[str], changes: Changes) -> None:
        for path in artifact:
            handle_layer(subject, path, Linear, self.name, changes)
