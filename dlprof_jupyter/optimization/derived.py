"""A value worked out from weights, and kept until they change."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Derived(Generic[T]):
    def __init__(self) -> None:
        self._kept: tuple[Any, T] | None = None

    def get(self, sources: Iterable[Tensor], make: Callable[[], T], *settings: Any) -> T:
        key = (settings, [_fingerprint(source) for source in sources])
        kept = self._kept
        if kept is None or kept[0] != key:
            # A tensor made in inference mode could not take part in a later training step.
            with torch.inference_mode(False), torch.no_grad():
                kept = self._kept = (key, make())
        return kept[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Derived, ()


def _fingerprint(tensor: Tensor) -> tuple[Any, ...]:
    """Writes through `.data` leave the version as it was, so a few values are compared too."""
    version = 0 if tensor.is_inference() else tensor._version
    count = min(tensor.numel(), 8)
    values = tensor.detach().as_strided((count,), (tensor.numel() // max(1, count),)).tolist()
    return tensor.data_ptr(), version, values
