"""Runs convolutions, and what lies between them, channels-last. The weights stay as they are."""

from typing import Any

from torch import Tensor, nn

from dlprof_jupyter.optimization.changes import Call, Changes, Depth, Handler
from dlprof_jupyter.optimization.layers import raw_access, region
from dlprof_jupyter.optimization.layers.guards import is_plain_call
from dlprof_jupyter.optimization.layers.layout import is_standard, relaid
from dlprof_jupyter.optimization.remedy import NotApplicable, Remedy, some
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares
from dlprof_jupyter.torch_compat.module_calls import own_parameter

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class ChannelsLast(Remedy):
    name = "channels_last"
    summary = "Activations are stored channels-last from one convolution to the next."
    saves = Shares(convolutions=0.2, norms_and_pooling=0.4)
    helped_by = ("tuned_kernels",)

    def plan(self, subject: Subject, survey: Survey) -> bool:
        paths = some(_paths(subject), "the model has no convolution over images or volumes")
        weights = (own_parameter(subject.module(path), "weight") for path in paths)
        if all(one is not None and not is_standard(one) for one in weights):
            raise NotApplicable("every filter is channels-last already")
        return True

    def apply(self, subject: Subject, artifact: Any, changes: Changes) -> None:
        paths = _paths(subject)
        for path in paths:
            changes.handle(subject.module(path), ConvertsInput, self.name)
        region.add_regions(subject, paths, self.name, changes)

    def describe(self, artifact: Any) -> str:
        return raw_access.limit_in_words()


class ConvertsInput(Handler):
    depth = Depth.AROUND

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        if is_plain_call(self.module, args, kwargs):
            return proceed(self.converted(args[0]))
        return proceed(*args, **kwargs)

    def converted(self, images: Any) -> Any:
        if type(images) is not Tensor or not region.is_inside() or images.is_nested:
            return images
        is_image = images.is_floating_point() and images.dim() == len(self.module.kernel_size) + 2
        return relaid(images) if is_image and images.is_cpu and is_standard(images) else images


def _paths(subject: Subject) -> list[str]:
    return subject.paths_of(lambda module: isinstance(module, _CONVOLUTIONS))
