"""What `torch.export` knows about sizes, and its way to ONNX. Importing this takes seconds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.printers import PythonPrinter

aten: Any = torch.ops.aten
require_equal_sizes: Any = torch._check
ONLY_CHECKS_TYPES = aten._assert_tensor_metadata.default
CHECKS_VALUES = (aten._assert_async.default, aten._assert_async.msg)
CHECKS_SIZES = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)
TO_COPY = aten._to_copy.default
VIEWS = (aten.view.default, aten._unsafe_view.default)


def is_known(condition: Any) -> bool:
    """Whether it holds for all sizes. Asking adds no condition to the export."""
    return statically_known_true(condition)


def changes_its_arguments(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return bool(schema and schema.is_mutable)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def noting_tests_for_one() -> Any:
    """Otherwise torch takes every free size to be 2 or more, and `if size == 1` leaves no trace."""
    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


class SymbolicSizes:
    def __init__(self, program: ExportedProgram) -> None:
        values = (node.meta.get("val") for node in program.graph.nodes)
        self._sizes = next(one for one in values if hasattr(one, "fake_mode")).fake_mode.shape_env

    def depend_on_values(self) -> bool:
        return any(map(self._sizes.is_unbacked_symint, self._sizes.var_to_range))

    def written(self, size: Any) -> str:
        if isinstance(size, int):
            return str(size)
        expression = self._sizes.replace(size.node.expr if hasattr(size, "node") else size)
        return str(PythonPrinter().doprint(expression)).replace("math.", "")

    def conditions(self) -> list[str]:
        sizes = self._sizes
        deferred = (one for some in sizes.deferred_runtime_asserts.values() for one in some)
        found = [self.written(one.expr) for one in (*sizes.guards, *deferred)]
        for symbol, bounds in sizes.var_to_range.items():
            if bounds.lower.is_Integer and bounds.lower > 1:
                found.append(f"{self.written(symbol)} >= {bounds.lower}")
            if bounds.upper.is_Integer:
                found.append(f"{self.written(symbol)} <= {bounds.upper}")
        return [f"({one})" for one in dict.fromkeys(found) if one != "True"]


def with_onnx_operators_only(program: ExportedProgram, opset: int) -> ExportedProgram:
    """Also without in-place operators. That takes another trace, unless it is so already."""
    from torch.onnx._internal.exporter import _fx_passes, _registration

    registry = _registration.ONNXRegistry.from_torchlib(opset_version=opset)
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    if all(registry.is_registered(one.target) and not changes_its_arguments(one) for one in calls):
        return program
    with noting_tests_for_one():
        return _fx_passes.decompose_with_registry(program, registry)


@contextmanager
def not_traced_again(program: ExportedProgram) -> Iterator[None]:
    """The ONNX exporter would, for longer than all its other work takes."""
    vars(program)["run_decompositions"] = lambda *_, **__: program
    try:
        yield
    finally:
        del vars(program)["run_decompositions"]
