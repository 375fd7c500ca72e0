"""An operator call as plain data: enough to make it again, and the key that it is cached under."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any

import msgspec
from msgspec import Struct

ITEM_BYTES = {
    **dict.fromkeys(("complex128",), 16),
    **dict.fromkeys(("float64", "int64", "complex64"), 8),
    **dict.fromkeys(("float32", "int32"), 4),
    **dict.fromkeys(("bfloat16", "float16", "int16"), 2),
    **dict.fromkeys(("bool", "int8", "uint8"), 1),
}
_VALUES_DECIDE = (
    *("pow", "dropout", "bernoulli", "attention", "norm", "upsample", "arange", "loss"),
    *("uniform", "clamp", "hardtanh", "threshold", "hist", "quantile", "linspace"),
)


class Reuse(Struct, frozen=True, array_like=True):
    """How a tensor of indices returns to the same rows."""

    distinct: int
    factors: tuple[float, ...]


class TensorSpec(Struct, frozen=True, omit_defaults=True, tag="tensor"):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str = "float32"
    sparse_rows: int | None = None
    """For a sparse gradient, how many rows it holds."""
    below: int | None = None
    """For indices, a bound that the operator's other arguments do not give."""
    reuse: Reuse | None = None
    share: float | None = None
    """For a mask, how much of it is set."""

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        if self.sparse_rows is not None:
            return self.sparse_rows * prod(self.shape[1:])
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def bytes(self) -> int:
        """What reading it moves: an expanded tensor is as large as what it was expanded from."""
        return min(self.span, prod(self.shape)) * ITEM_BYTES.get(self.dtype, 1)


class Named(Struct, frozen=True, tag="named"):
    """An attribute of torch, such as a dtype or a memory format."""

    name: str


Item = TensorSpec | Named | bool | int | float | str | None


class Call(Struct, frozen=True, dict=True):
    name: str
    """Without the namespace, which is always ATen's."""
    overload: str
    arguments: tuple[Item | tuple[Item, ...], ...]
    """All of them, in the order of the schema."""

    def tensors(self) -> Iterator[TensorSpec]:
        for argument in self.arguments:
            for item in argument if isinstance(argument, tuple) else (argument,):
                if isinstance(item, TensorSpec):
                    yield item

    @cached_property
    def _key(self) -> bytes:
        # Python holds 1, 1.0 and True equal, and torch does not.
        return msgspec.json.encode(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Replay(Struct, frozen=True, omit_defaults=True):
    """Milliseconds for one call, with warm caches and no page faults."""

    best_ms: float
    typical_ms: float
    outputs: tuple[TensorSpec, ...] = ()
    """Those that are new memory."""
    allocations: tuple[int, ...] = ()
    """The large blocks that it takes (positive) and gives back (negative), in order."""
    primitives: tuple[tuple[str, float], ...] = ()
    """The identity and best time of each library call inside it."""


class Output(Struct, frozen=True, omit_defaults=True):
    spec: TensorSpec
    shares: int | None = None
    """The place of the argument whose memory it uses."""
    is_input: bool = False
    """Whether it is that very tensor, and not a view of it."""


class Refusal(Struct, frozen=True):
    reason: str


def dense(shape: Sequence[int], dtype: str = "float32", **hints: Any) -> TensorSpec:
    strides = tuple(prod(max(1, n) for n in shape[axis + 1 :]) for axis in range(len(shape)))
    return TensorSpec(tuple(shape), strides, dtype, **hints)


def neutral(name: str, value: Any) -> Any:
    """Learning rates and the like change from step to step without changing the time."""
    if type(value) is not float:
        return value
    is_finite = abs(value) < float("inf")
    if is_finite and (value in (0, 1) or any(word in name for word in _VALUES_DECIDE)):
        return value
    return -1.0 if value < 0 and not is_finite else 1.0
