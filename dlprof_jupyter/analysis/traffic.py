"""The least bytes that a call must move: each input read once, and each output written once."""

from collections.abc import Iterator, Sequence
from math import ceil, prod
from typing import Any, NamedTuple

from msgspec import Struct

from dlprof_jupyter.base.dtypes import find_dtype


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
    def item_bytes(self) -> float:
        dtype = find_dtype(self.dtype)
        return dtype.bytes if dtype else 1

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        if self.sparse_rows is not None:
            return self.sparse_rows * prod(self.shape[1:])
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def span_bytes(self) -> int:
        return ceil(self.span * self.item_bytes)

    @property
    def bytes(self) -> int:
        """What reading it moves: an expanded tensor is as large as what it was expanded from."""
        if self.sparse_rows is not None:
            return min(self.span_bytes, ceil(prod(self.shape) * self.item_bytes))
        stored = prod(n for n, step in zip(self.shape, self.strides, strict=True) if step)
        return min(self.span_bytes, ceil(stored * self.item_bytes))


def dense(shape: Sequence[int], dtype: str = "float32", **hints: Any) -> TensorSpec:
    strides = tuple(prod(max(1, n) for n in shape[axis + 1 :]) for axis in range(len(shape)))
    return TensorSpec(tuple(shape), strides, dtype, **hints)


class Traffic(NamedTuple):
    read: list[int]
    """For each tensor among the arguments."""
    written: int

    @property
    def total(self) -> int:
        return sum(self.read) + self.written


def traffic(
    name: str, arguments: Sequence[object], outputs: Sequence[TensorSpec], overload: str = ""
) -> Traffic:
    """`name` has no namespace. `outputs` are those that are new memory."""
    tensors = list(tensors_among(arguments))
    written = _written(name, arguments, tensors, outputs)
    is_view = not (outputs or name.endswith("_") or overload.endswith(("out", "grad_input")))
    if is_view or name.endswith("_like") or name.startswith(("new_", "resize", "as_strided")):
        return Traffic([0] * len(tensors), written)
    return Traffic(_read(name, tensors, outputs, written), written)


def tensors_among(arguments: Sequence[object]) -> Iterator[TensorSpec]:
    for argument in arguments:
        for item in argument if isinstance(argument, tuple) else (argument,):
            if isinstance(item, TensorSpec):
                yield item


def _written(
    name: str, arguments: Sequence[object], tensors: list[TensorSpec], outputs: Sequence[TensorSpec]
) -> int:
    if "empty" in name:
        return 0
    lists = [one for one in arguments if isinstance(one, tuple)]
    if lists and name.startswith(("_foreach_", "_fused_")) and name.endswith("_"):
        # A fused optimizer's second list holds the gradients, which it only reads.
        written = [lists[0], *lists[2:]] if name.startswith("_fused_") else lists[:1]
        return sum(spec.bytes for spec in tensors_among(written))
    if name.endswith("_") and tensors:
        return min(spec.bytes for spec in tensors if spec is tensors[0] or spec.sparse_rows)
    return sum(spec.bytes for spec in outputs)


def _read(
    name: str, tensors: list[TensorSpec], outputs: Sequence[TensorSpec], written: int
) -> list[int]:
    sizes = [spec.bytes for spec in tensors]
    if name in ("copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_"):
        sizes[0] = 0
    elif name.endswith("_") and any(spec.sparse_rows for spec in tensors):
        sizes[0] = written
    elif ("embedding" in name and "backward" not in name) or name == "index_select":
        # A lookup reads only the rows that it is asked for.
        row = ceil(prod(tensors[0].shape[1:]) * tensors[0].item_bytes)
        rows = tensors[1].reuse.distinct if tensors[1].reuse else prod(tensors[1].shape)
        sizes[0] = min(sizes[0], outputs[0].bytes if name == "index_select" else rows * row)
    elif name.startswith("nll_loss") or name in ("gather", "index"):
        largest = sizes.index(max(sizes))
        sizes[largest] = min(sizes[largest], sum(spec.bytes for spec in outputs[:1]))
    return sizes
