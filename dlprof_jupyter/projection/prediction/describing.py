"""A live operator call as a `Call`, with what its indices and masks say about its cost."""

from collections.abc import Callable
from typing import Any

import msgspec
import torch

from dlprof_jupyter.analysis.lookups import reuse_factors
from dlprof_jupyter.analysis.traffic import Reuse, TensorSpec
from dlprof_jupyter.projection.replay.calls import Call, Named, neutral
from dlprof_jupyter.projection.replay.operands import spec_of
from dlprof_jupyter.torch_compat.operators import name_of, overload_of, schema_of

_NAMED = (torch.dtype, torch.layout, torch.memory_format)


class _Undescribable(Exception):
    pass


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, tuple | list):
        return []
    return [tensor for item in value for tensor in tensors_in(item)]


def described(
    func: Any, args: Any, kwargs: dict[str, Any], is_true: Callable[[torch.Tensor], bool]
) -> Call | None:
    """None for an operator from outside ATen, or with arguments that are not plain data."""
    if func.namespace != "aten":
        return None
    name, wanted = name_of(func), schema_of(func).arguments
    values = [*args, *(kwargs.get(one.name, one.default_value) for one in wanted[len(args) :])]
    try:
        items = [_item(name, value) for value in values]
    except _Undescribable:
        return None
    for place, (argument, value) in enumerate(zip(wanted, values, strict=True)):
        if argument.name == "indices" and isinstance(value, list | tuple):
            items[place] = _advanced_indices(values[0], value, is_true)
        elif argument.name == "indices" and "embedding" in name and is_true(value):
            items[place] = msgspec.structs.replace(items[place], reuse=_reuse_of(value))
    return Call(name, overload_of(func), tuple(items))


def _item(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided and not value.is_sparse:
            raise _Undescribable
        return spec_of(value)
    if isinstance(value, list | tuple):
        return tuple(_item(name, item) for item in value)
    if isinstance(value, _NAMED):
        return Named(str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, torch.Generator):
        return None
    if value is None or type(value) in (bool, int, float, str):
        return neutral(name, value)
    raise _Undescribable


def _advanced_indices(
    source: torch.Tensor, indices: Any, is_true: Callable[[torch.Tensor], bool]
) -> tuple[TensorSpec | None, ...]:
    specs: list[TensorSpec | None] = []
    axis = 0
    for index in indices:
        if index is None:
            specs.append(None)
        elif index.dtype == torch.bool:
            share = (
                float(f"{index.float().mean():.2g}") if is_true(index) and index.numel() else 0.5
            )
            specs.append(msgspec.structs.replace(spec_of(index), share=share))
            axis += index.dim() - 1
        else:
            specs.append(msgspec.structs.replace(spec_of(index), below=source.shape[axis]))
        axis += 1
    return tuple(specs)


def _reuse_of(indices: torch.Tensor) -> Reuse:
    """Rounded, so that like batches share one replay."""
    factors = tuple(round(share, 1) for share in reuse_factors(indices.numpy()))
    return Reuse(int(float(f"{len(indices.unique()):.2g}")), factors)
