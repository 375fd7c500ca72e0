"""Runs the model under bf16 autocast, and hands float32 to the loss."""

from typing import Any

import torch
from torch import Tensor

from dlprof_jupyter.optimization.changes import Call, Changes, Depth, Handler
from dlprof_jupyter.optimization.equivalence import LOW_PRECISION
from dlprof_jupyter.optimization.remedy import NotApplicable, Remedy, Stage, some
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares
from dlprof_jupyter.torch_compat.onednn import only_converts_bf16, takes_bf16
from dlprof_jupyter.torch_compat.trees import map_tensors, tree_leaves


class Bf16(Remedy):
    name = "bf16"
    summary = "Calls run under bf16 autocast, and return float32."
    saves = Shares(convolutions=0.5, products=0.6)
    helped_by = ("allocator",)
    excludes = (
        "winograd",
        "fold_norm",
        "onednn_linear",
        "prepack",
        "split_linear",
        "fuse_depthwise",
        "int8",
    )
    stage = Stage.STEP
    tolerance = LOW_PRECISION
    side_effect = "Products would be computed in bfloat16, which costs precision."

    def plan(self, subject: Subject, survey: Survey) -> list[str]:
        if not takes_bf16() or only_converts_bf16():
            raise NotApplicable("this processor cannot multiply in bf16")
        if not any(one.dtype == torch.float32 for one in subject.model.parameters()):
            raise NotApplicable("the model has no float32 weights")
        return some(survey.entries, "the step calls none of the model's modules")

    def everything(self, subject: Subject) -> list[str]:
        return [""]

    def apply(self, subject: Subject, artifact: list[str], changes: Changes) -> None:
        for path in artifact:
            changes.handle(subject.module(path), _Autocast, self.name, only_converts_bf16())


class _Autocast(Handler):
    depth = Depth.AROUND
    can_be_compiled = True

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        given = (next(self.module.parameters(), None), *tree_leaves((args, kwargs)))
        floats = [one for one in given if isinstance(one, Tensor) and one.is_floating_point()]
        # Otherwise the user has chosen a type or a device, and expects results in it.
        is_float = all(one.dtype == torch.float32 and one.is_cpu for one in floats)
        if not is_float or torch.is_autocast_enabled("cpu"):
            return proceed(*args, **kwargs)
        # On a processor that only converts bf16, a convolution's backward pass raises.
        if torch.is_grad_enabled() and self.options[Bf16.name]:
            return proceed(*args, **kwargs)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = proceed(*args, **kwargs)
        return map_tensors(_widened, outputs)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
