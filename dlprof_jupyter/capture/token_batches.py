"""How many real and padded tokens a model's input holds, and its part in generating text."""

import inspect
import weakref
from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from dlprof_jupyter.capture.batch_sizes import takes_sequences_first
from dlprof_jupyter.capture.frameworks import generation_settings
from dlprof_jupyter.torch_compat.peeking import peek

_IDS = ("input_ids", "decoder_input_ids", "idx", "tokens", "token_ids")
_PADDING_MASKS = ("src_key_padding_mask", "key_padding_mask", "padding_mask")
_CACHES = ("cache", "past_key_values", "cache_params")


class Stage(IntEnum):
    NONE = 0
    PREFILL = 1
    DECODE = 2


class TokenBatch(NamedTuple):
    lengths: NDArray[np.int64]
    """The real tokens of each row. In decoding, 1 for each text that has not ended."""
    width: int
    stage: Stage = Stage.NONE
    recomputed: int = 0
    """In decoding without a cache, the earlier tokens of a row that are computed again."""


_NO_TOKENS = TokenBatch(np.zeros(0, np.int64), 0, Stage.PREFILL)


class TokenReader:
    """For one outermost module."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(nn.Module.modules(model))
        self._may_generate = any(
            kind.__module__.startswith("transformers.")
            for kind in {base for one in modules for base in type(one).__mro__}
        )
        self.applies = self._may_generate or any(isinstance(m, nn.Embedding) for m in modules)
        first = next((one for one in modules if list(nn.Module.parameters(one, False))), None)
        self._padding_id = first.padding_idx if isinstance(first, nn.Embedding) else None
        if not self._may_generate and any(map(takes_sequences_first, modules)):
            self.applies = False
        self._names: list[str] = []
        with suppress(Exception):
            self._names = list(inspect.signature(type(model).forward).parameters)[1:]
        self._last_ids: NDArray[Any] | None = None
        self._is_growing = False
        self._last_settings: weakref.ref[Any] | None = None

    def read(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool
    ) -> TokenBatch | None:
        try:
            given = dict(zip(self._names, args, strict=False)) | kwargs
            if args and isinstance(args[0], Mapping):
                given |= args[0]
            ids: Any = next((given[name] for name in _IDS if given.get(name) is not None), None)
            if ids is None and args and self._padding_id is not None:
                ids = args[0]
            is_ids = type(ids) is Tensor and ids.dim() == 2 and not ids.is_floating_point()
            settings = generation_settings() if self._may_generate else None
            if settings is not None:
                return self._in_generate(ids if is_ids else None, given, settings)
            return self._in_own_code(ids, given, trains) if is_ids else None
        except Exception:
            return None

    def _in_generate(self, ids: Tensor | None, given: dict[str, Any], settings: Any) -> TokenBatch:
        goes_on = self._last_settings is not None and self._last_settings() is settings
        self._last_settings = weakref.ref(settings)
        if ids is None:
            return _NO_TOKENS
        rows, width = ids.shape
        has_cache = any(given.get(name) is not None for name in _CACHES)
        beams = settings.num_beams or 1
        if not goes_on or (has_cache and width > 1):
            lengths = self._lengths(ids, given)
            if lengths is None or "encoder_outputs" in given:
                return _NO_TOKENS
            return TokenBatch(lengths[::beams], width, Stage.PREFILL)
        lengths = np.ones(rows // beams, np.int64)
        if rows > 1 and beams == 1 and (last := peek(ids)) is not None:
            # A text that has ended is fed padding until the longest has.
            pad = peek(getattr(settings, "_pad_token_tensor", None))
            lengths[last[:, -1] == (settings.pad_token_id if pad is None else pad)] = 0
        return TokenBatch(lengths, 1, Stage.DECODE, width - 1)

    def _in_own_code(self, ids: Tensor, given: dict[str, Any], trains: bool) -> TokenBatch | None:
        last, self._last_ids = self._last_ids, None if trains else peek(ids)
        rows, width = ids.shape
        if width == 1 and not trains and any(given.get(name) is not None for name in _CACHES):
            return TokenBatch(np.ones(rows, np.int64), 1, Stage.DECODE)
        self._is_growing = _grew_by_a_token(last, self._last_ids, may_slide=self._is_growing)
        if self._is_growing:
            return TokenBatch(np.ones(rows, np.int64), 1, Stage.DECODE, width - 1)
        lengths = self._lengths(ids, given)
        return None if lengths is None else TokenBatch(lengths, width)

    def _lengths(self, ids: Tensor, given: dict[str, Any]) -> NDArray[np.int64] | None:
        rows, width = ids.shape
        name = next((one for one in _PADDING_MASKS if given.get(one) is not None), None)
        mask = given.get(name or "attention_mask")
        if isinstance(mask, Tensor) and mask.dim() == 2 and len(mask) == rows:
            if (values := peek(mask)) is None:
                return None
            is_real = (values[:, -width:] == 0) == bool(name)
        elif mask is not None:
            return None
        elif self._padding_id is None:
            return np.full(rows, width)
        elif (values := peek(ids)) is None:
            return None
        else:
            is_real = values != self._padding_id
        # Padding is at one end. What lies between real tokens cannot be cut off.
        lengths = width - is_real.argmax(1) - is_real[:, ::-1].argmax(1)
        return np.asarray(lengths * is_real.any(1))


def _grew_by_a_token(last: NDArray[Any] | None, ids: NDArray[Any] | None, may_slide: bool) -> bool:
    """At the longest context the first token drops out. Ids that are all equal say nothing."""
    if last is None or ids is None or len(last) != len(ids) or ids.shape[1] < 2:
        return False
    kept = last[:, 1:] if may_slide and last.shape == ids.shape else last
    return np.array_equal(kept, ids[:, :-1]) and bool(ids.min() < ids.max())
