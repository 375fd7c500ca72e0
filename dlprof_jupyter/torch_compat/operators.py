"""What the dispatcher knows about an operator, and the means to see each call to it."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

OpOverload = torch._ops.OpOverload
TensorMethods = torch._C.TensorBase


class LightDispatchMode(TorchDispatchMode):
    """Without the wrapper that hides a mode from Dynamo, which costs more than most operators."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def shapes_only_mode() -> Any:
    """Inside it, new tensors have no memory, and an operator with no rule for shapes raises."""
    return FakeTensorMode(allow_fallback_kernels=False)


def name_of(operator: Any) -> str:
    """Without its namespace or overload."""
    return str(operator._opname)


def overload_of(operator: Any) -> str:
    return str(operator._overloadname)


def schema_of(operator: Any) -> Any:
    return operator._schema


def aten_schemas(name: str) -> dict[str, Any]:
    """By overload. Empty if ATen has no such operator."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return {}
    operators = {overload: getattr(packet, overload) for overload in packet.overloads()}
    # The rest belong to TorchScript's interpreter.
    return {
        overload: operator._schema
        for overload, operator in operators.items()
        if torch._C._dispatch_has_kernel(operator.name())
    }


def native_function(operator: Any) -> Any:
    """What is behind the overload, without a Python frame around each call."""
    return operator._op


def sparse_values(tensor: Tensor) -> Tensor:
    """Unlike `values()`, this also takes a tensor that is not coalesced."""
    return tensor._values()


def sparse_rows(tensor: Tensor) -> int:
    return tensor._nnz()


def written_names(operator: Any) -> list[str]:
    """Of the arguments that its schema says it writes to."""
    arguments = operator._schema.arguments
    return [one.name for one in arguments if one.alias_info and one.alias_info.is_write]
