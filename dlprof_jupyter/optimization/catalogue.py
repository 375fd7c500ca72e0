"""The remedies, in the order in which they are tried and applied, and `dl.apply_remedies`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.optimization import call_remedies as calls
from dlprof_jupyter.optimization import focal
from dlprof_jupyter.optimization import layer_remedies as layers
from dlprof_jupyter.optimization import weight_remedies as weights
from dlprof_jupyter.optimization.subject import Changes, Subject
from dlprof_jupyter.optimization.survey import Survey

Plan = dict[str, Any]
"""The settings of each remedy, as plain data."""


class Remedy(NamedTuple):
    summary: str
    plan: Callable[[Subject, Survey], Any]
    """Its settings for this step. Raises NotApplicable."""
    apply: Callable[[Subject, Any, Changes], None]


REMEDIES = {
    "allocator": Remedy(
        "freed memory is kept instead of being faulted in again; only a restart undoes this",
        calls.plan_allocator,
        calls.allocator,
    ),
    "cut_backward": Remedy(
        "gradients that no optimizer uses are no longer computed",
        calls.plan_cut_backward,
        calls.cut_backward,
    ),
    "winograd": Remedy(
        "3 × 3 convolutions use Winograd's algorithm: the tile, by pixels in the batch",
        layers.plan_winograd,
        layers.winograd,
    ),
    "channels_last": Remedy(
        "convolution weights, and so activations, are stored channels-last",
        weights.plan_channels_last,
        weights.channels_last,
    ),
    "fused_optimizer": Remedy(
        "the optimizer updates all parameters in one call, with the state that it has",
        weights.plan_fused_optimizer,
        weights.fused_optimizer,
    ),
    "focal_loss": Remedy(
        "this loss gives way to dlprof_jupyter.nn.sigmoid_focal_loss where they agree",
        focal.plan_focal_loss,
        focal.focal_loss,
    ),
    "bf16": Remedy(
        "the model runs under bf16 autocast, and hands float32 to the loss",
        calls.plan_bf16,
        calls.bf16,
    ),
    "fold_norm": Remedy(
        "each convolution does the work of the fixed norm, and the activation, after it",
        layers.plan_fold_norm,
        layers.fold_norm,
    ),
    "onednn_linear": Remedy(
        "these linear layers run in oneDNN instead of MKL",
        layers.plan_onednn_linear,
        partial(layers.switch_linears, "in_onednn"),
    ),
    "prepack": Remedy(
        "these layers keep a copy of their weights in oneDNN's own layout",
        layers.plan_prepack,
        layers.prepack,
    ),
    "fuse_depthwise": Remedy(
        "depthwise and pointwise convolutions run together, this many rows at a time",
        layers.plan_fuse_depthwise,
        layers.fuse_depthwise,
    ),
    "int8": Remedy(
        "these linear layers multiply in int8, from a quantised copy of their weights",
        layers.plan_int8,
        partial(layers.switch_linears, "quantizes"),
    ),
    "scheduler": Remedy(
        "these modules ('' is the model) run their branches side by side",
        calls.plan_scheduler,
        partial(calls.compile_with, "dlprof"),
    ),
    "compile": Remedy(
        "these modules ('' is the model) run under torch.compile",
        calls.plan_compile,
        partial(calls.compile_with, "inductor"),
    ),
}
LOSSY = ("bf16", "int8")
COMPILERS = ("scheduler", "compile")


def apply_remedies(
    step: Callable[[], Any],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    **remedies: Any,
) -> Callable[[], None]:
    """Applies remedies with the settings that `dl.optimize` found, and returns what undoes them.

    It checks neither results nor speed. After an error, nothing has changed.
    """
    subject = Subject(step, model, optimizer).unwrapped()
    subject.check()
    if unknown := remedies.keys() - REMEDIES.keys():
        raise ArgumentError(
            f"No remedy is called {min(unknown)!r}. Choose from {', '.join(REMEDIES)}."
        )
    return applied(subject, remedies).close


def applied(subject: Subject, plan: Mapping[str, Any]) -> Changes:
    # The allocator goes last, because it cannot be taken back if another one fails.
    names = sorted((name for name in REMEDIES if plan.get(name)), key="allocator".__eq__)
    with Changes() as changes:
        for name in names:
            REMEDIES[name].apply(subject, plan[name], changes)
        return changes.pop_all()
