"""Finds an event's signature, reading its strides and scalars only where they can matter."""

import re
from collections.abc import Callable, Hashable

from dlprof_jupyter.analysis.events import Signature
from dlprof_jupyter.analysis.operator_costs import needs_values

# A call this short is all overhead, whatever its strides.
_SHORT_NS = 12_000
_MOST_VARIANTS = 24
_FRACTION = re.compile(r"-?\d+(\.\d*(e[-+]?\d+)?|e[-+]?\d+)")
# Elsewhere a real number, such as a learning rate, changes from step to step but not the time.
_FRACTIONS_MATTER = re.compile("pow|dropout|bernoulli|attention|addmm|baddbmm|norm$")


class SignatureTable:
    """`key` stands for the name, shapes and types."""

    def __init__(self) -> None:
        self._variants: dict[Hashable, dict[tuple[str, str], Signature]] = {}

    def stand_in(self, key: Hashable, name: str, length_ns: int) -> Signature | None:
        """The first signature under `key`, if this call need not be told apart from it."""
        variants = self._variants.get(key)
        if not variants or (length_ns >= _SHORT_NS and len(variants) < _MOST_VARIANTS):
            return None
        return None if needs_values(name) else next(iter(variants.values()))

    def exact(
        self, key: Hashable, name: str, strides: str, values: str, make: Callable[[], Signature]
    ) -> Signature:
        if ("." in values or "e-" in values) and not _FRACTIONS_MATTER.search(name):
            values = _FRACTION.sub("", values)
        variants = self._variants.setdefault(key, {})
        if (strides, values) not in variants:
            variants[strides, values] = make()
        return variants[strides, values]
