"""Dynamic quantisation of linear layers, for calls that need no gradient."""

from dlprof_jupyter.optimization.changes import Changes, handler_of
from dlprof_jupyter.optimization.choosing import (
    handle_layer,
    large_linears,
    make_watchable,
    untrained,
)
from dlprof_jupyter.optimization.equivalence import LOW_PRECISION
from dlprof_jupyter.optimization.layers.linear import Linear
from dlprof_jupyter.optimization.remedy import NotApplicable, Remedy
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares


class Int8(Remedy):
    name = "int8"
    summary = "These linear layers multiply in int8, from a quantised copy of their weights."
    saves = Shares(products=0.65)
    tolerance = LOW_PRECISION
    side_effect = "Linear layers would multiply 8-bit integers, which costs precision."

    def plan(self, subject: Subject, survey: Survey) -> list[str]:
        if survey.runs_backward:
            raise NotApplicable("it is for inference, and this step trains")
        return untrained(large_linears(subject, survey), "large linear layer")

    def everything(self, subject: Subject) -> list[str]:
        return subject.paths_of(Linear.is_large)

    def apply(self, subject: Subject, artifact: list[str], changes: Changes) -> None:
        layers = [handle_layer(subject, path, Linear, self.name, changes) for path in artifact]
        make_watchable(layers)
        # Now, so that the first run afterwards is as fast as the later ones.
        for layer in filter(Linear.is_large, layers):
            if handler := handler_of(layer, Linear):
                handler.quantized()
