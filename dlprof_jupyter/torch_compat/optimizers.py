"""The inside of a step of torch's own optimizers."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

_SLOT = "_init_group"


def takes_torchs_step(optimizer: Optimizer) -> bool:
    """Whether its step is torch's, and not a subclass's, which may do anything with the lists."""
    methods = (getattr(type(optimizer), name, None) for name in ("step", _SLOT))
    return all(getattr(one, "__module__", "").startswith("torch.optim.") for one in methods)


def replaced_gathering(optimizer: Optimizer) -> Any:
    return vars(optimizer).get(_SLOT)


def replace_gathering(optimizer: Optimizer, gather: Callable[..., Any] | None) -> None:
    """A step calls this for each group, after its closure, to list what is to be updated.

    Optimizers leave it out of their pickles and copies.
    """
    if gather is None:
        vars(optimizer).pop(_SLOT, None)
    else:
        vars(optimizer)[_SLOT] = gather


def gather(optimizer: Optimizer, group: dict[str, Any], *lists: Any) -> Any:
    return getattr(type(optimizer), _SLOT)(optimizer, group, *lists)


def step_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Updates this group's parameters and their state. No hook runs, and no setting changes."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=[group])
    del vars(twin)[_SLOT]
    twin._need_device_dtype_check_for_fused = False  # type: ignore[attr-defined]
    with torch.no_grad():
        inspect.unwrap(type(optimizer).step)(twin)
