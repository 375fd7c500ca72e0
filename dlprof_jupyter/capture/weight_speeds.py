"""After decoding: how fast this machine reads the model's weights, and multiplies each type.

Decoding reads every weight for each token, so these two bound it.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dlprof_jupyter.machine.memory import free_bytes

_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_MOST_READ_BYTES, _LEAST_TENSOR_BYTES = 1 << 30, 1 << 19
_SIDE, _MOST_MATRICES = 1024, 32
_PASSES, _ENOUGH_SECONDS = 3, 0.1


def weight_speeds(model: nn.Module, rows: int) -> dict[str, Any]:
    """Fields for `Generation`; none where the weights are not plain tensors on the CPU."""
    matrices = [one for one in nn.Module.parameters(model) if one.dim() == 2]
    if not matrices or not all(type(one) is nn.Parameter and one.is_cpu for one in matrices):
        return {}
    sizes: Counter[torch.dtype] = Counter()
    for one in matrices:
        sizes[one.dtype] += one.numel()
    count = min(_MOST_MATRICES, sizes.total() // _SIDE**2)
    if not count or free_bytes() < 16 * count * _SIDE**2:
        return {}
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        memory = torch.empty(count, _SIDE * _SIDE, dtype=torch.float32, device="cpu")
        return {
            "weight_type": _name(sizes.most_common(1)[0][0]),
            "read_bytes_per_s": _read_rate(matrices),
            "weights_per_s": {_name(kind): _product_rate(memory, kind, rows) for kind in _TYPES},
        }


def _read_rate(matrices: list[nn.Parameter]) -> float | None:
    parts, size = [], 0
    for one in matrices:
        fits = one.is_contiguous() and not (one.nbytes % 4 or one.storage_offset())
        if fits and one.nbytes >= _LEAST_TENSOR_BYTES and size < _MOST_READ_BYTES:
            parts.append(one.detach().view(-1).view(torch.float32))
            size += one.nbytes
    return size / _quickest(lambda: [part.sum() for part in parts]) if parts else None


def _product_rate(memory: Tensor, kind: torch.dtype, rows: int) -> float:
    matrices = memory.view(-1).view(kind)[: memory.numel()].view(-1, _SIDE, _SIDE).fill_(0.5)
    inputs = memory.new_ones(rows, _SIDE, dtype=kind)

    def multiply(some: Tensor) -> float:
        return _quickest(lambda: [nn.functional.linear(inputs, one) for one in some])

    # An emulated type can be a hundred times as slow, and then caches make no difference.
    first = multiply(matrices[:1])
    if first * len(matrices) > _ENOUGH_SECONDS:
        return _SIDE**2 / first
    return matrices.numel() / multiply(matrices)


def _quickest(run: Callable[[], object]) -> float:
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < _PASSES and sum(seconds) < _ENOUGH_SECONDS):
        started = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _name(kind: torch.dtype) -> str:
    return str(kind).removeprefix("torch.")
