"""The buffers of a cache that an engine fills in place.

Inside `generate` they have room to spare, and the cache holds views of the rows in use. Those
become ordinary tensors when it ends. Anywhere else, each step gets buffers that it fills exactly.
"""

import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dlprof_jupyter.torch_compat.call_context import passed_over_by_compiler

_ROWS = 2
# Spare rows are multiplied too, and growing copies the cache.
_GROWS_BY = 64


class _Lent(NamedTuple):
    buffers: list[Tensor]
    views: "list[weakref.ref[Tensor]]"
    rows: int


class _ThisThread(threading.local):
    lent: list[_Lent] | None = None
    """None outside `generate`. There may be several caches, as with an assistant model."""


_thread = _ThisThread()


class Step:
    """`shape` is what the first of the cached tensors has after it."""

    def __init__(self, cached: Sequence[Tensor], shape: Sequence[int]) -> None:
        batch, heads, self._rows, _ = shape
        filled = cached[0].shape[_ROWS]
        self.buffers = _taken_back(cached, self._rows) or _copied(cached, self._rows)
        places = _first_places(batch, heads, self._rows - filled).clone()
        places[..., _ROWS] += filled
        self.last_inputs = [torch.tensor([filled]), places]

    def results(self) -> list[Tensor]:
        if _thread.lent is None:
            return self.buffers
        # Detached, so that they can let go of the buffers later.
        views = [one.narrow(_ROWS, 0, self._rows).data for one in self.buffers]
        _thread.lent.append(_Lent(self.buffers, list(map(weakref.ref, views)), self._rows))
        return views


def _taken_back(cached: Sequence[Tensor], rows: int) -> list[Tensor] | None:
    """Only the very views that the last step lent. Rows behind an earlier one are in use."""
    found, kept = None, []
    for lent in _thread.lent or ():
        views = [one() for one in lent.views]
        if list(map(id, views)) == list(map(id, cached)) and _has_room(lent, cached, rows):
            found = lent.buffers
        elif any(one is not None for one in views):
            kept.append(lent)
    if _thread.lent:
        _thread.lent[:] = kept
    return found


def _has_room(lent: _Lent, views: Sequence[Tensor], rows: int) -> bool:
    # `.data` may have been replaced.
    is_unmoved = list(map(Tensor.data_ptr, views)) == list(map(Tensor.data_ptr, lent.buffers))
    is_whole = views[0].shape[_ROWS] == lent.rows
    return is_unmoved and is_whole and rows <= lent.buffers[0].shape[_ROWS]


def _copied(cached: Sequence[Tensor], rows: int) -> list[Tensor]:
    room = rows if _thread.lent is None else rows + _GROWS_BY
    buffers = []
    for one in cached:
        batch, heads, filled, width = one.shape
        buffers.append(buffer := one.new_empty((batch, heads, room, width)))
        buffer.narrow(_ROWS, 0, filled).copy_(one)
        if room > rows:
            # Their weights are zero, which would not cancel a NaN.
            buffer.narrow(_ROWS, rows, room - rows).zero_()
    return buffers


@lru_cache(16)
def _first_places(batch: int, heads: int, rows: int) -> Tensor:
    return torch.stack(torch.meshgrid(*map(torch.arange, (batch, heads, rows)), indexing="ij"), -1)


@contextmanager
def _with_room_to_spare() -> Iterator[None]:
    outer, lent = _thread.lent, list[_Lent]()
    try:
        _thread.lent = lent
        yield
    finally:
        _thread.lent = outer
        for view in (alive for one in lent for ref in one.views if (alive := ref()) is not None):
            with torch.inference_mode(view.is_inference()):
                view.data = view.clone(memory_format=torch.contiguous_format)


_watchers = 0


@contextmanager
def watching_generate() -> Iterator[None]:
    """Hugging Face's, on its class, so that copies and pickles of a model stay plain."""
    global _watchers
    if (home := sys.modules.get("transformers.generation.utils")) is None:
        yield
        return
    if not _watchers:
        home.GenerationMixin.generate = _sparing(home.GenerationMixin.generate)
    _watchers += 1
    try:
        yield
    finally:
        _watchers -= 1
        now = home.GenerationMixin.generate
        # Someone else may have wrapped it since.
        if not _watchers and getattr(now, "__globals__", None) is globals():
            home.GenerationMixin.generate = now.__wrapped__


def _sparing(generate: Any) -> Any:
    @wraps(generate)
    @passed_over_by_compiler
    def with_static_cache(*args: Any, **kwargs: Any) -> Any:
        with _with_room_to_spare():
            return generate(*args, **kwargs)

    return with_static_cache
