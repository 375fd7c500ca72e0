"""FLOPs and bytes of operators whose arguments are not simply their inputs."""

import pytest
import torch

import dlprof_jupyter as dl

N = 64
FLOATS = 4 * N * N
values, mask = torch.ones(N, N), torch.ones(N, N, dtype=torch.bool)
row, result, narrow = torch.ones(N), torch.ones(N, N), torch.ones(N, N, dtype=torch.int8)
weight, term = torch.ones(2 * N, N), torch.ones(N, 2 * N)
CASES = {
    "aten::where": (lambda: torch.where(mask, values, values), 0, N * N + 3 * FLOATS),
    "aten::mul": (lambda: mask * values, N * N, N * N + 2 * FLOATS),
    "aten::mm": (lambda: torch.mm(values, values, out=result), 2 * N**3, 3 * FLOATS),
    "aten::exp": (lambda: torch.exp(values, out=result), N * N, 2 * FLOATS),
    "aten::log": (lambda: torch.log(values, out=torch.empty(0)), N * N, 2 * FLOATS),
    "aten::sub": (lambda: row.expand(N, N) - values, N * N, 4 * N + 2 * FLOATS),
    "aten::_int_mm": (lambda: torch._int_mm(narrow, narrow), 2 * N**3, 2 * N * N + FLOATS),
    "mkldnn::_linear_pointwise": (
        lambda: torch.ops.mkldnn._linear_pointwise.binary(values, term, weight, None, "add"),
        4 * N**3,
        7 * FLOATS,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_costs_by_hand(name):
    run, flops, moved = CASES[name]
    with dl.record() as recording:
        run()
    ops = recording.profile.ops
    assert tuple(ops[ops["name"] == name][["flops", "bytes"]].sum()) == (flops, moved)


def test_a_sparse_input_is_not_counted_as_a_dense_one():
    few = torch.eye(N).to_sparse()
    with dl.record() as recording:
        torch.sparse.mm(few, values)
        result.add_(few)
    ops = recording.profile.ops
    ops = ops[ops["name"].isin(("aten::addmm", "aten::add_"))]
    assert ops["name"].nunique() == 2 and ops[["flops", "bytes"]].isna().all(axis=None)
