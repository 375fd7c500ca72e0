"""A oneDNN primitive or MKL routine as its log describes it, and what follows from that."""

import re
from typing import NamedTuple

import msgspec

from dlprof_jupyter.base.dtypes import DTYPES, find_dtype

_TYPES = "|".join([*(dtype.short for dtype in DTYPES if dtype.short), "undef"])
_MODERN = re.compile(rf"(\w+?)[_:]({_TYPES}):[^:]*:[^:]*:([^:]*)(?::([\dx]*)(?=:))?(?::f(\d+))?")
_EARLY_TYPED = re.compile(rf"(in|out):({_TYPES})_(\w+)$")
_EARLY_UNTYPED = re.compile(r"f(\w+):(\w+)$")
_POST_OPS = re.compile(r"attr-post-ops:(\S+)|post_ops:'([^']*)'")


class Operand(NamedTuple):
    name: str
    dtype: str | None
    layout: str
    strides: str = ""
    """Given only where the tensor is not dense."""
    is_compensated: bool = False
    """Whether int8 weights carry correction terms, which their layout does not show."""


class LibraryCall(msgspec.Struct, frozen=True, cache_hash=True):
    """Everything that a verbose line says about a call, except when it ran and for how long."""

    library: str
    kind: str
    implementation: str = ""
    problem: str = ""
    propagation: str = "undef"
    descriptors: str = ""
    attributes: str = ""
    auxiliary: str = ""
    engine: str = "cpu"

    @property
    def direction(self) -> str:
        return "forward" if self.propagation.startswith("forward") else self.propagation

    @property
    def operands(self) -> list[Operand]:
        found = []
        for text in self.descriptors.split():
            if match := _MODERN.match(text):
                name, dtype, layout, strides, flags = match.groups("")
                found.append(Operand(name, dtype, layout, strides, flags not in ("", "0")))
            elif match := _EARLY_TYPED.match(text):
                found.append(Operand("src" if match[1] == "in" else "dst", match[2], match[3]))
            elif match := _EARLY_UNTYPED.match(text):
                found.append(Operand(match[1], None, match[2]))
        return [one for one in found if "undef" not in (one.dtype, one.layout)]

    @property
    def dtype(self) -> str | None:
        """The type of the first input."""
        if self.library == "onednn":
            return next((operand.dtype for operand in self.operands), None)
        if match := re.search(r"_(BF16|F16|S8|S16)", self.implementation):
            return match[1].lower()
        dtype = find_dtype(
            (self.problem if self.kind == "fft" else self.implementation)[:1].upper()
        )
        return dtype.short if dtype else None

    @property
    def layout(self) -> str | None:
        tags = [f"{operand.name}:{operand.layout}" for operand in self.operands if operand.layout]
        return " ".join(tags) or None

    @property
    def post_ops(self) -> str:
        match = _POST_OPS.search(self.attributes)
        return (match[1] or match[2].strip(";").replace(";", "+")) if match else ""
