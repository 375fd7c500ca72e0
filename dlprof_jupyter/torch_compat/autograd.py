"""The autograd engine's state, and the hooks into it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def running_node() -> Any:
    """The node of the backward graph that this thread is in, or None."""
    return _C._current_autograd_node()


def after_backward(callback: Callable[[], None]) -> None:
    """Called once, when the backward pass that is running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_saved_tensor_hooks() -> bool:
    return bool(_C._autograd._top_saved_tensors_default_hooks(True))


def base_of(tensor: Tensor) -> Tensor:
    """What a view was taken from, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def without_base(tensor: Tensor) -> Tensor:
    """For saving: a view holds its base, which may be an output and so hold the saver."""
    return tensor.detach() if tensor._is_view() else tensor


def release_saved_tensors(ctx: Any) -> None:
    """Unless the graph is being retained."""
    ctx.maybe_clear_saved_tensors()
