"""The remedies, and `dl.apply_remedies`."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.optimization.changes import Changes
from dlprof_jupyter.optimization.remedies.allocator import Allocator
from dlprof_jupyter.optimization.remedies.bf16 import Bf16
from dlprof_jupyter.optimization.remedies.channels_last import ChannelsLast
from dlprof_jupyter.optimization.remedies.compile import Compile
from dlprof_jupyter.optimization.remedies.cut_backward import CutBackward
from dlprof_jupyter.optimization.remedies.engines import ENGINES
from dlprof_jupyter.optimization.remedies.focal_loss import FasterFocalLoss
from dlprof_jupyter.optimization.remedies.fold_norm import FoldNorm
from dlprof_jupyter.optimization.remedies.fuse_depthwise import FuseDepthwise
from dlprof_jupyter.optimization.remedies.fused_optimizer import FusedOptimizer
from dlprof_jupyter.optimization.remedies.int8 import Int8
from dlprof_jupyter.optimization.remedies.onednn_linear import OnednnLinear
from dlprof_jupyter.optimization.remedies.prepack import Prepack
from dlprof_jupyter.optimization.remedies.scheduler import Scheduler
from dlprof_jupyter.optimization.remedies.split_linear import SplitLinear
from dlprof_jupyter.optimization.remedies.threads import ThreadCount
from dlprof_jupyter.optimization.remedies.tuned_kernels import TunedKernels
from dlprof_jupyter.optimization.remedies.winograd import Winograd
from dlprof_jupyter.optimization.remedy import Choice, Remedy
from dlprof_jupyter.optimization.saving import restored
from dlprof_jupyter.optimization.subject import Subject

REMEDIES: dict[str, Remedy] = {
    remedy.name: remedy
    for remedy in (
        ThreadCount(),
        Allocator(),
        CutBackward(),
        FusedOptimizer(),
        FasterFocalLoss(),
        TunedKernels(),
        Bf16(),
        Winograd(),
        ChannelsLast(),
        FoldNorm(),
        OnednnLinear(),
        Prepack(),
        SplitLinear(),
        FuseDepthwise(),
        Int8(),
        *ENGINES,
        Scheduler(),
        Compile(),
    )
}
"""They are applied in this order, and those of equal promise are tried in it."""


def apply_remedies(
    step: Callable[[], Any] | None = None,
    model: nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    saved: str | os.PathLike[str] | None = None,
    **remedies: Any,
) -> Callable[[], None]:
    """Applies remedies, and returns what undoes them. The step is not run, and nothing is timed.

    Each setting is what `dl.optimize` found, or `True` for all that fits. `saved` is a folder from
    `result.save`. Applying a remedy again is harmless. After an error, nothing has changed.
    """
    if unknown := remedies.keys() - REMEDIES.keys():
        raise ArgumentError(
            f"No remedy is called {min(unknown)!r}. Choose from {', '.join(REMEDIES)}."
        )
    remedies = {name: settings for name, settings in remedies.items() if settings}
    artifacts: Mapping[str, Any] = {}
    if saved is not None:
        if not isinstance(model, nn.Module):
            raise ArgumentError("saved needs the model: pass model=.")
        plan, artifacts = restored(saved, model, REMEDIES)
        remedies = plan | remedies | {name: plan[name] for name in artifacts}
    if model is None and (needy := [name for name in remedies if REMEDIES[name].needs_model]):
        raise ArgumentError(f"{needy[0]} needs the model: pass model=.")
    given = (_no_step if step is None else step, nn.Module() if model is None else model, optimizer)
    subject = Subject(*given).unwrapped()
    subject.check()
    return applied(subject, remedies, artifacts).close


def applied(subject: Subject, plan: Mapping[str, Any], artifacts: Mapping[str, Any]) -> Changes:
    """An artifact that is not given is made here."""
    chosen = [remedy for remedy in REMEDIES.values() if remedy.name in plan]
    with Changes() as changes:
        # What lasts goes last, because it cannot be taken back if another remedy fails.
        for remedy in sorted(chosen, key=lambda remedy: remedy.lasting_effect is not None):
            settings = plan[remedy.name]
            try:
                if remedy.name not in artifacts:
                    choice = Choice.of(remedy, subject, settings)
                else:
                    choice = Choice(remedy, settings, artifacts[remedy.name])
                changes.enter_context(choice.apply_to(subject))
            except ArgumentError:
                raise
            except (TypeError, ValueError, AttributeError) as error:
                raise ArgumentError(
                    f"{remedy.name} cannot take {settings!r:.80} ({error}). Pass True, or the "
                    "settings in the .code of an optimization."
                ) from error
        return changes.pop_all()


def lasting_effects(names: Iterable[str]) -> list[str]:
    return [effect for name in names if (effect := REMEDIES[name].lasting_effect)]


def _no_step() -> None:
    pass
