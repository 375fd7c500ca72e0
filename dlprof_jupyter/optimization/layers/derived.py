"""A value worked out from weights, and kept until they change."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dlprof_jupyter.torch_compat.write_watch import WriteWatch

T = TypeVar("T")


class Derived(Generic[T]):
    """The value must share no memory with its sources."""

    def __init__(self) -> None:
        self._kept: tuple[Any, list[WriteWatch], T] | None = None

    def get(self, sources: Sequence[Tensor], make: Callable[[], T], *settings: Any) -> T:
        kept, key = self._kept, (len(sources), settings)
        if kept is None or kept[0] != key or not all(map(WriteWatch.holds, kept[1], sources)):
            # A tensor made in inference mode could not take part in a later training step.
            with torch.inference_mode(False), torch.no_grad():
                value = make()
                # Only now, since some ways of reading a tensor look like writing to it.
                kept = self._kept = (key, list(map(WriteWatch, sources)), value)
        return kept[2]

    def __reduce__(self) -> tuple[Any, ...]:
        return Derived, ()
