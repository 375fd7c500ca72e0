import pytest
import torch

from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.analysis.library_costs import call_bytes
from dlprof_jupyter.analysis.operator_costs import operator_cost
from dlprof_jupyter.base.dtypes import DTYPES, find_dtype


@pytest.mark.filterwarnings("ignore")
def test_the_profiler_s_spellings_and_sizes_are_torch_s():
    known = [dtype for dtype in DTYPES if hasattr(torch, dtype.name)]
    tensors = [torch.empty(4, dtype=getattr(torch, dtype.name)) for dtype in known]
    with torch.profiler.profile(record_shapes=True) as profiler:
        for tensor in tensors:
            torch.ops.aten.alias(tensor)
    events = profiler.profiler.kineto_results.events()
    spelt = [event.dtypes()[0] for event in events if event.name() == "aten::alias"]
    assert [find_dtype(spelling) for spelling in spelt] == known
    assert [max(1, dtype.bytes) for dtype in known] == [tensor.itemsize for tensor in tensors]


@pytest.mark.parametrize(
    ("spelling", "size"),
    [("__int64", 8), ("long long", 8), ("short", 2), ("struct c10::Half", 2), ("c10::quint8", 1)],
)
def test_every_compiler_s_types_have_bytes(spelling, size):
    cost = operator_cost("aten::add", [[10], [10], []], [spelling, spelling, "Scalar"], [])
    assert cost.bytes == 30 * size


def test_a_product_with_int8_weights_writes_floats():
    shapes, dtypes = [[2, 8], [4, 8], [4]], ["float", "signed char", "float"]
    cost = operator_cost("aten::_weight_int8pack_mm", shapes, dtypes, [])
    assert (cost.flops, cost.bytes) == (128, 64 + 32 + 16 + 32)


@pytest.mark.parametrize(
    ("routine", "sizes"),
    [("CGEMM", (8, 8, 8)), ("GEMM_S8U8S32", (1, 1, 4)), ("GEMM_BF16BF16F32", (2, 2, 4))],
)
def test_each_matrix_of_an_mkl_product_has_its_own_type(routine, sizes):
    moved = call_bytes(LibraryCall("mkl", "gemm", routine, "m2n3k5"))
    assert moved == 10 * sizes[0] + 15 * sizes[1] + 6 * sizes[2]
