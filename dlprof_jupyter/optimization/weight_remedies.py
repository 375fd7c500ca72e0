"""Remedies that change how weights are laid out and updated. Checkpoints stay interchangeable."""

from typing import Any

import torch
from torch import Tensor, nn

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.optimization.subject import Changes, NotApplicable, Subject
from dlprof_jupyter.optimization.survey import Survey

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_FUSABLE = (torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad)


def plan_channels_last(subject: Subject, survey: Survey) -> bool:
    if not (weights := _filters(subject.model)):
        raise NotApplicable("the model has no convolution over images or volumes")
    if all(one.stride(1) == 1 for one in weights):
        raise NotApplicable("every filter is channels-last already, or 1 × 1")
    return True


def channels_last(subject: Subject, _: bool, changes: Changes) -> None:
    for weight in _filters(subject.model):
        changes.callback(_lay_out, weight, weight.stride(), subject.optimizer)
        wanted = torch.empty_like(weight, device="meta", memory_format=_FORMATS[weight.dim()])
        _lay_out(weight, wanted.stride(), subject.optimizer)
    if subject.optimizer is not None:
        _keep_checkpoints_plain(subject.optimizer, changes)


def plan_fused_optimizer(subject: Subject, survey: Survey) -> str:
    optimizer = subject.optimizer
    if optimizer is None:
        raise NotApplicable("no optimizer was given")
    fuses = isinstance(optimizer, _FUSABLE) and not survey.sparse_gradients
    mode = "fused" if fuses else "foreach"
    if any(mode not in group or group.get("differentiable") for group in optimizer.param_groups):
        raise NotApplicable(f"this {type(optimizer).__name__} has no fused or foreach form")
    if all(group.get("fused") or group[mode] for group in optimizer.param_groups):
        raise NotApplicable(f"the optimizer is {mode} already")
    return mode


def fused_optimizer(subject: Subject, mode: str, changes: Changes) -> None:
    optimizer = subject.optimizer
    if optimizer is None:
        raise ArgumentError("fused_optimizer needs the optimizer.")
    wanted = {"fused": True, "foreach": None} if mode == "fused" else {"foreach": True}
    before = [{key: group.get(key) for key in wanted} for group in optimizer.param_groups]

    def switch(*_: Any) -> None:
        for group in optimizer.param_groups[: len(before)]:
            group.update(wanted)
        _align_state(optimizer)

    def switch_back(groups: list[dict[str, Any]]) -> None:
        for group, flags in zip(groups, before, strict=False):
            group.update(flags)

    # Loading a checkpoint replaces the groups, so they are looked up when they are needed.
    changes.callback(lambda: switch_back(optimizer.param_groups))
    changes.enter_context(optimizer.register_load_state_dict_post_hook(switch))
    changes.enter_context(
        optimizer.register_state_dict_post_hook(lambda _, state: switch_back(state["param_groups"]))
    )
    switch()


def _filters(model: nn.Module) -> list[Tensor]:
    weights = (m._parameters.get("weight") for m in model.modules() if isinstance(m, _CONVOLUTIONS))
    return list({one: None for one in weights if one is not None})


def _lay_out(weight: Tensor, strides: tuple[int, ...], optimizer: Any) -> None:
    """The parameter stays the same object, since optimizers and the user's code hold it."""
    weight.data = _with_strides(weight.data, strides)
    if weight.grad is not None:
        weight.grad = _with_strides(weight.grad, strides)
    if optimizer is not None:
        _align(weight, optimizer.state.get(weight, {}))


def _keep_checkpoints_plain(optimizer: Any, changes: Changes) -> None:
    def contiguous_state(_: Any, saved: dict[str, Any]) -> None:
        saved["state"] = {
            number: {k: v.contiguous() if _is_dense(v) else v for k, v in state.items()}
            for number, state in saved["state"].items()
        }

    changes.enter_context(optimizer.register_load_state_dict_post_hook(_align_state))
    changes.enter_context(optimizer.register_state_dict_post_hook(contiguous_state))


def _align_state(optimizer: Any) -> None:
    for parameter, state in optimizer.state.items():
        _align(parameter, state)


def _align(parameter: Tensor, state: dict[str, Any]) -> None:
    """Fused kernels walk through memory, and would pair the wrong elements without a word."""
    for key, value in state.items():
        if _is_dense(value) and value.shape == parameter.shape:
            state[key] = _with_strides(value, parameter.stride())


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())
