"""Keeps weights in oneDNN's own layout, for calls that need no gradient."""

from torch import nn

from dlprof_jupyter.optimization.changes import Changes
from dlprof_jupyter.optimization.choosing import (
    handle_layer,
    large_linears,
    make_watchable,
    untrained,
)
from dlprof_jupyter.optimization.layers.convolution import Convolution
from dlprof_jupyter.optimization.layers.linear import Linear
from dlprof_jupyter.optimization.layers.region import add_regions
from dlprof_jupyter.optimization.remedy import Remedy
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares


class Prepack(Remedy):
    name = "prepack"
    summary = "These layers keep a copy of their weights in oneDNN's own layout."
    saves = Shares(convolutions=0.08, products=0.25)

    def plan(self, subject: Subject, survey: Survey) -> list[str]:
        layers = {**survey.convolutions, **large_linears(subject, survey)}
        return untrained(layers, "convolution or large linear layer")

    def everything(self, subject: Subject) -> list[str]:
        return subject.paths_of(lambda module: Convolution.suits(module) or Linear.is_large(module))

    def apply(self, subject: Subject, artifact: list[str], changes: Changes) -> None:
        convolutions = [path for path in artifact if isinstance(subject.module(path), nn.Conv2d)]
        for path in artifact:
            kind = Convolution if path in convolutions else Linear
            handle_layer(subject, path, kind, self.name, changes)
        if convolutions:
            add_regions(subject, convolutions, self.name, changes)
        make_watchable(map(subject.module, artifact))
