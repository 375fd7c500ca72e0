"""Buffers that stay bound to an engine. Copying a small tensor is quicker than binding it."""

from collections.abc import Sequence
from ctypes import c_float, memmove

import torch
from torch import Tensor

from dlprof_jupyter.optimization.engines.engine import Session
from dlprof_jupyter.torch_compat.write_watch import address_of

_MOST_BYTES, _MOST_TENSORS = 1 << 20, 12


class Staged:
    """For tensors like these, in one thread at a time."""

    def __init__(self, session: Session, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        with torch.inference_mode(False):
            given, made = ([torch.empty_like(one) for one in some] for some in (inputs, outputs))
            faults = torch.empty(1, dtype=torch.float32)
        self._run, self._kept = session.bound(given, [*made, faults]), (given, made, faults)
        self._inputs, self._outputs = (
            [(address_of(one), one.nbytes) for one in some] for some in (given, made)
        )
        self._faults = c_float.from_address(address_of(faults))

    def run(self, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        """False if the engine cannot be trusted with these values."""
        for one, (address, size) in zip(inputs, self._inputs, strict=True):
            memmove(address, address_of(one), size)
        self._run()
        for one, (address, size) in zip(outputs, self._outputs, strict=True):
            memmove(address_of(one), address, size)
        return not self._faults.value


def is_worth_staging(tensors: Sequence[Tensor]) -> bool:
    """Not with a cache, whose shapes never come again."""
    return len(tensors) <= _MOST_TENSORS and sum(one.nbytes for one in tensors) <= _MOST_BYTES
