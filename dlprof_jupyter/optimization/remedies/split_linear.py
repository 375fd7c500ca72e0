"""Linear layers on a few rows, with each thread on its own block of the weights."""

import math

from dlprof_jupyter.optimization.changes import Changes
from dlprof_jupyter.optimization.choosing import handle_layer, large_linears, untrained
from dlprof_jupyter.optimization.layers.linear import FEW_ROWS, Linear
from dlprof_jupyter.optimization.remedy import Remedy, some
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares


class SplitLinear(Remedy):
    name = "split_linear"
    summary = "On a few rows, each thread multiplies its own block of these layers' weights."
    saves = Shares(products=0.3)

    def plan(self, subject: Subject, survey: Survey) -> list[str]:
        layers = large_linears(subject, survey)
        paths = untrained(layers, "large linear layer")
        rows = (math.prod(use.shape[:-1]) for path in paths for use in layers[path])
        some([n for n in rows if n <= FEW_ROWS], f"no layer gets {FEW_ROWS} rows or fewer")
        return paths

    def everything(self, subject: Subject) -> list[str]:
        return subject.paths_of(Linear.is_large)

    def apply(self, subject: Subject, artifact: list[str], changes: Changes) -> None:
        for path in artifact:
            handle_layer(subject, path, Linear, self.name, changes)
