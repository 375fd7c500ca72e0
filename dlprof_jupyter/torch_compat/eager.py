"""When it is safe to read a tensor's values in Python and to work on it in place."""

import torch
from torch import Tensor

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether operators are being compiled, traced or transformed rather than simply run."""
    return (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def is_batched_gradient(tensor: Tensor) -> bool:
    """As `autograd.grad(is_grads_batched=True)` passes to a backward function."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def is_plain_cpu(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and tensor.is_cpu and tensor.layout == torch.strided
