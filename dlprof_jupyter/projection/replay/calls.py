"""An operator call as plain data: enough to make it again, and the key that it is cached under."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct

from dlprof_jupyter.analysis.traffic import TensorSpec, Traffic, tensors_among, traffic

_VALUES_DECIDE = (
    *("pow", "dropout", "bernoulli", "attention", "norm", "upsample", "arange", "loss"),
    *("uniform", "clamp", "hardtanh", "threshold", "hist", "quantile", "linspace"),
)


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
        return tensors_among(self.arguments)

    def traffic(self, outputs: Sequence[TensorSpec]) -> Traffic:
        return traffic(self.name, self.arguments, outputs, self.overload)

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


class OutputSpec(Struct, frozen=True, omit_defaults=True):
    spec: TensorSpec
    shares: int | None = None
    """The place of the argument whose memory it uses."""
    is_input: bool = False
    """Whether it is that very tensor, and not a view of it."""


class Refusal(Struct, frozen=True):
    reason: str


def neutral(name: str, value: Any) -> Any:
    """Learning rates and the like change from step to step without changing the time."""
    if type(value) is not float:
        return value
    is_finite = abs(value) < float("inf")
    if is_finite and (value in (0, 1) or any(word in name for word in _VALUES_DECIDE)):
        return value
    return -1.0 if value < 0 and not is_finite else 1.0
