"""What lies between calling a module and its `forward`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as _globals
from torch.utils.hooks import RemovableHandle

_SLOT = "_compiled_call_impl"
TORCHS_ATTRIBUTES = frozenset({*vars(nn.Module()), _SLOT} - {"training"})


def own_call(module: nn.Module) -> Callable[..., Any]:
    """The module's hooks and `forward`, whatever has taken over its calls."""
    return module._call_impl


def replaced_call(module: nn.Module) -> Any:
    return module._compiled_call_impl


def replace_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """Through the slot of `Module.compile`, which torch leaves out of pickles and copies."""
    if call is None:
        vars(module).pop(_SLOT, None)
    else:
        vars(module)[_SLOT] = call


def hook_ids(module: nn.Module) -> tuple[int, ...]:
    return (
        *module._forward_hooks,
        *module._forward_pre_hooks,
        *module._backward_hooks,
        *module._backward_pre_hooks,
    )


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def own_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """Live: its parameters, buffers and children."""
    return [module._parameters, module._buffers, module._modules]


def has_global_hooks() -> bool:
    return bool(_globals._has_any_global_hook())


def is_bare(module: nn.Module) -> bool:
    """Whether a call runs the `forward` of its class and nothing else."""
    return not (hook_ids(module) or has_global_hooks() or "forward" in vars(module))


def hooks_ever_registered() -> int:
    """In the whole process. While this stands still, no module has gained a hook."""
    return RemovableHandle.next_id


def own_parameter(module: nn.Module, name: str) -> Tensor | None:
    """None if it is computed on access, as under weight norm or pruning."""
    return module._parameters.get(name)


def convolves_plainly(module: nn.Conv2d) -> bool:
    return type(module)._conv_forward is nn.Conv2d._conv_forward
