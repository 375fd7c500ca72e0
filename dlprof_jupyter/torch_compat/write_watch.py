"""Notices any write to a tensor, also through `.data`, NumPy or a fused optimizer.

Making a lazy clone flags a storage as copy-on-write, and whoever asks for a writable pointer clears
the flag. The clone is dropped at once, so clearing it copies nothing and the data never moves.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from ctypes import string_at
from itertools import starmap
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_C: Any = torch._C
_SMALL_BYTES = 1 << 15
_flaggings: "WeakKeyDictionary[Any, object]" = WeakKeyDictionary()
"""A token for each time that a storage was flagged, so that one watch cannot blind another."""
_latest_flagging = [object()]


def _address_in_older_torch(tensor: Tensor) -> int:
    start = _C._data_address(tensor)
    return int(start + tensor.storage_offset() * tensor.itemsize) if tensor.numel() else 0


address_of: Callable[[Tensor], int] = getattr(
    _C.TensorBase, "const_data_ptr", _address_in_older_torch
)
"""Unlike `data_ptr`, this does not count as a write."""
version_of_dict: Callable[[dict[Any, Any]], int] = _C._dynamo.guards.dict_version
"""It changes with any write to the dict."""


class WriteWatch:
    """Where the flag cannot tell, as for shared memory, it compares with a copy instead."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._view = tensor, _view_of(tensor)
        with _C._DisableTorchDispatch():
            self._token = _flagged(tensor)
            self._copy = None if self._token else tensor.detach().clone()

    def holds(self, tensor: Tensor) -> bool:
        """Whether this is the watched tensor, with the values that it had."""
        if tensor is not self._tensor or _view_of(tensor) != self._view:
            return False
        if self._copy is None:
            token = _flaggings.get(tensor.untyped_storage())
            return token is self._token and bool(_C._is_cow_tensor(tensor))
        with _C._DisableTorchDispatch():
            if not torch.equal(tensor, self._copy):
                return False
            if token := _flagged(tensor):
                self._token, self._copy = token, None
        return True


class WriteWatches:
    """Of all of a model's tensors, at a fraction of a microsecond each while nothing happens."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._watches = tensors, list(map(WriteWatch, tensors))
        self._flagged: list[Tensor] = []
        self._small: list[Tensor] = []
        """Without a flag, as a pretrained norm's statistics are. Their bytes are compared."""
        self._spans: list[tuple[int, int]] = []
        self._bytes: list[bytes] = []
        self._others: Sequence[int] = ()
        self._glance: tuple[Any, ...] | None = None

    def written(self) -> list[int]:
        """The places of those that may have changed since they were last renewed."""
        watches, tensors = self._watches, self._tensors
        # In this order: the spans are valid only while no tensor has moved.
        if self._glance == self._at_a_glance() and self._bytes == self._read_spans():
            return [place for place in self._others if not watches[place].holds(tensors[place])]
        found = [place for place, one in enumerate(watches) if not one.holds(tensors[place])]
        copies = {place: one._copy for place, one in enumerate(watches) if one._copy is not None}
        small = {place: one for place, one in copies.items() if _is_small(tensors[place])}
        self._others = [place for place in copies if place not in small]
        self._flagged = [one._tensor for one in watches if one._copy is None]
        self._small = [tensors[place] for place in small]
        self._spans = list(map(_span_of, self._small))
        self._bytes = [string_at(*_span_of(one)) for one in small.values()]
        self._glance = None if found else self._at_a_glance()
        return found

    def renew(self, place: int) -> None:
        self._watches[place], self._glance = WriteWatch(self._tensors[place]), None

    def _at_a_glance(self) -> tuple[Any, ...]:
        tensors = self._flagged + self._small
        return (
            all(map(_C._is_cow_tensor, self._flagged)),
            _latest_flagging[0],
            list(map(address_of, tensors)),
            list(map(Tensor.stride, tensors)),
            list(map(Tensor.numel, tensors)),
        )

    def _read_spans(self) -> list[bytes]:
        return list(starmap(string_at, self._spans))


def _span_of(tensor: Tensor) -> tuple[int, int]:
    return address_of(tensor), tensor.nbytes


def _is_small(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and 0 < tensor.nbytes <= _SMALL_BYTES


def move_out_of_files(tensors: Iterable[Tensor]) -> None:
    """Pretrained weights lie in a private mapping of their file, which cannot be flagged.

    Nothing else can write there, so they may as well be in ordinary memory.
    """
    waiting = [one for one in tensors if one.is_cpu and _is_alone(one) and not _flagged(one)]
    files = _private_file_mappings() if waiting else []
    for tensor in waiting:
        if any(tensor.data_ptr() in addresses for addresses in files):
            with torch.inference_mode(tensor.is_inference()):
                own = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
                tensor.data = own.copy_(tensor.data)


def _view_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def users_of(storage: torch.UntypedStorage) -> int:
    """How many tensors lie in it."""
    # The storage object through which we ask counts too.
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def is_stored_in(tensor: Tensor, storage: torch.UntypedStorage) -> bool:
    return bool(_C._has_storage(tensor) and _C._storage_address(tensor) == storage._cdata)


def _is_alone(tensor: Tensor) -> bool:
    return users_of(tensor.untyped_storage()) <= 1


def _flagged(tensor: Tensor) -> object | None:
    storage = tensor.untyped_storage()
    if _C._is_cow_tensor(tensor) and storage in _flaggings:
        return _flaggings[storage]
    _flaggings.pop(storage, None)
    # Another user of the memory may be a NumPy array, which has its pointer already.
    if _is_alone(tensor):
        # Memory that torch did not allocate is refused.
        with suppress(RuntimeError):
            torch._lazy_clone(tensor.detach())
            _latest_flagging[0] = _flaggings[storage] = token = object()
            return token
    return None


def _private_file_mappings() -> list[range]:
    maps = Path("/proc/self/maps")
    rows = map(bytes.split, maps.read_bytes().splitlines()) if maps.exists() else ()
    spans = (row[0].split(b"-") for row in rows if row[1].endswith(b"p") and row[4] != b"0")
    return [range(int(start, 16), int(end, 16)) for start, end in spans]
