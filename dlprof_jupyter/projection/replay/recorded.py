"""A profile's call sites as a tree, and each turned back into a call that torch accepts."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Any

import msgspec
import pandas as pd
import torch

from dlprof_jupyter.analysis.events import NODE_PREFIX, OP, phase_of_name
from dlprof_jupyter.analysis.traffic import TensorSpec, dense
from dlprof_jupyter.base.dtypes import ORDINARY, find_dtype
from dlprof_jupyter.projection.replay.calls import Call, Refusal, neutral
from dlprof_jupyter.torch_compat.operators import aten_schemas

_NUMBERS = {"int": (int,), "float": (int, float), "bool": (bool,), "number": (bool, int, float)}


@dataclass(eq=False)
class RecordedSite:
    row: Any
    """Of `Profile.call_sites`."""
    parent: "RecordedSite | None" = None
    children: "list[RecordedSite]" = field(default_factory=list)
    gradient_dtypes: dict[tuple[int, ...], str] = field(default_factory=dict)
    """Of the profile's parameters, by shape."""

    def walk(self) -> "Iterator[RecordedSite]":
        waiting = [self]
        while waiting:
            yield (site := waiting.pop())
            waiting += reversed(site.children)

    @property
    def is_operator(self) -> bool:
        """Not a label, and not the autograd engine's own work around the operators it calls."""
        name = self.row.name
        is_node = name.startswith(NODE_PREFIX) or phase_of_name(name) == "backward"
        return self.row.kind == OP and (not is_node or name.startswith("CompiledFunction"))

    def listed(self, column: str) -> list[Any]:
        return _listed(getattr(self.row, column))

    @property
    def dtypes(self) -> list[str]:
        return _dtypes(self.row.dtypes)

    def tensor_arguments(self) -> tuple[TensorSpec | None, ...]:
        given = zip(self.listed("shapes"), map(_replayable, self.dtypes), strict=False)
        return tuple(dense(shape, of) if of else None for shape, of in given)

    def tensor_dtype(self) -> str | None:
        return next(filter(None, map(_replayable, self.dtypes)), None)


def site_tree(call_sites: pd.DataFrame) -> dict[int, RecordedSite]:
    rows: list[Any] = list(call_sites.itertuples(index=False))
    dtypes: dict[tuple[int, ...], str] = {}
    named = (row for row in rows if isinstance(row.name, str))
    sites = {row.site: RecordedSite(row, gradient_dtypes=dtypes) for row in named}
    for number, site in sites.items():
        if site.row.name == "torch::autograd::AccumulateGrad":
            with suppress(ValueError, TypeError):
                dtypes |= {one.shape: one.dtype for one in site.tensor_arguments() if one}
        # A caller comes before what it calls, which also keeps a damaged file free of cycles.
        if not pd.isna(site.row.parent) and site.row.parent < number:
            site.parent = sites.get(site.row.parent)
        if site.parent:
            site.parent.children.append(site)
    return sites


def call_at(site: RecordedSite, uses_onednn: bool | None = None) -> Call | Refusal:
    namespace, _, name = site.row.name.partition("::")
    if namespace != "aten" or not _schemas(name):
        return Refusal("not an ATen operator")
    try:
        shapes, dtypes = site.listed("shapes"), site.dtypes
        if not shapes:
            return Refusal("its shapes were not recorded")
        strides = site.listed("strides") or [None] * len(shapes)
        values = site.listed("arguments") or [None] * len(shapes)
        recorded = list(zip(shapes, strides, dtypes, values, strict=True))
        for overload, schema in _schemas(name).items():
            if len(schema.arguments) == len(recorded):
                arguments = [
                    _argument(site, wanted, *given)
                    for wanted, given in zip(schema.arguments, recorded, strict=True)
                ]
                if not any(argument is _MISMATCH for argument in arguments):
                    return _completed(site, name, overload, arguments, uses_onednn)
    except (ValueError, TypeError, IndexError, StopIteration):
        pass
    return Refusal("the profiler did not record all of its arguments")


@cache
def is_composite(name: str, overload: str) -> bool:
    """Whether it only calls other operators, and has no kernel of its own."""
    operator = getattr(getattr(torch.ops.aten, name), overload)
    has_kernel = operator.has_kernel_for_dispatch_key
    keys = torch.DispatchKey
    return bool(has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU))


_MISMATCH = object()
_schemas = cache(aten_schemas)


@cache
def _replayable(spelling: str) -> str | None:
    """torch's name for a type that operands can be made of."""
    dtype = find_dtype(spelling)
    return dtype.name if dtype and dtype in ORDINARY else None


@cache
def _listed(text: Any) -> list[Any]:
    value = msgspec.json.decode(text) if isinstance(text, str) else []
    return value if isinstance(value, list) else []


@cache
def _dtypes(text: Any) -> list[str]:
    return text.split(", ") if isinstance(text, str) else [""]


def _argument(
    site: RecordedSite, wanted: Any, shape: Any, strides: Any, dtype: str, value: Any
) -> Any:
    kind = str(wanted.type)
    is_optional = kind.startswith("Optional[")
    kind = kind.removeprefix("Optional[").removesuffix("]") if is_optional else kind
    name = site.row.name
    if element := _replayable(dtype):
        return _tensor(site, shape, strides, element) if kind == "Tensor" else _MISMATCH
    if dtype == "TensorList":
        # A fused optimizer passes empty lists for the state that it does not keep.
        if kind != "List[Tensor]" or not (shape or name.startswith("aten::_fused_")):
            return _MISMATCH
        layouts = zip(shape, strides or [None] * len(shape), strict=True)
        known = site.gradient_dtypes if name.startswith("aten::_fused_") else {}
        usual = _dtype_nearby(site)
        return tuple(_tensor(site, *one, known.get(tuple(one[0]), usual)) for one in layouts)
    if dtype == "ScalarList" and kind.startswith("List[") and isinstance(value, list):
        accepted = _NUMBERS.get(kind[5:-1], ())
        return tuple(value) if all(type(item) in accepted for item in value) else _MISMATCH
    if dtype == "Scalar" and value is None:
        # Infinities are not recorded, nor is anything in old traces.
        return 1 if kind == "number" else _MISMATCH
    if dtype == "Scalar":
        return neutral(name, value) if type(value) in _NUMBERS.get(kind, ()) else _MISMATCH
    if dtype:
        return _MISMATCH
    if kind == "List[Optional[Tensor]]":
        return _indices(site)
    if kind == "str" and wanted.has_default_value():
        return wanted.default_value
    if kind == "Device" and not is_optional:
        return "cpu"
    return None if is_optional or kind == "Tensor" else _MISMATCH


def _tensor(site: RecordedSite, shape: Any, strides: Any, dtype: str) -> TensorSpec:
    if not all(type(n) is int and n >= 0 for n in (*shape, *(strides or ()))):
        raise ValueError(shape)
    if strides is None:
        return dense(shape, dtype)
    if len(strides) == len(shape):
        return TensorSpec(tuple(shape), tuple(strides), dtype)
    # Sparse: only an operator inside it, reading the values, shows how many rows there are.
    inside = (one.listed("shapes")[0] for one in site.walk() if one.row.name == "aten::to")
    rows = next(values[0] for values in inside if values and values[1:] == shape[1:])
    return dense(shape, dtype, sparse_rows=rows)


def _dtype_nearby(site: RecordedSite) -> str:
    """The profiler gives no type for a list of tensors."""
    nearby = (*site.walk(), site.parent)
    return next(filter(None, (one.tensor_dtype() for one in nearby if one)), "float32")


def _indices(site: RecordedSite) -> tuple[TensorSpec | None, ...]:
    """Advanced indices are not recorded, but indexing restrides its source by them, visibly."""
    shape, strides = site.listed("shapes")[0], site.listed("strides")[0]
    masks = [one for one in site.children if one.row.name == "aten::nonzero"]
    restrided = next(one for one in site.children if one.row.name == "aten::as_strided")
    sizes, steps = restrided.listed("arguments")[1:3]
    if restrided.listed("shapes")[0] != shape or 0 in strides:
        raise ValueError("the indexed axes are not adjacent")
    first, picked = steps.index(0), [n for n, step in zip(sizes, steps, strict=True) if not step]
    indexed = shape[first : len(shape) - (len(sizes) - first - len(picked))]
    if masks:
        mask = dense(indexed, "bool", share=prod(picked) / max(1, prod(indexed)))
        return (*[None] * first, mask)
    return (*[None] * first, *(dense(picked, "int64", below=size) for size in indexed))


def _completed(
    site: RecordedSite, name: str, overload: str, arguments: list[Any], uses_onednn: bool | None
) -> Call:
    if name in ("gelu", "gelu_backward") and uses_onednn is False and arguments[-1] == "none":
        # Text arguments are not recorded, but the exact GELU of dense data goes to oneDNN.
        source = arguments[0]
        if source == dense(source.shape, source.dtype) and source.dtype == "float32":
            arguments[-1] = "tanh"
    return Call(name, overload, tuple(arguments))
