import ctypes
import os
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import dlprof_jupyter as dl
from dlprof_jupyter.analysis.events import CallTree, Event, Signature
from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.analysis.library_costs import named_sizes
from dlprof_jupyter.capture.mkl_ties import OrderMatcher
from dlprof_jupyter.formats.verbose_lines import Timed

pytestmark = pytest.mark.skipif(
    not (torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()),
    reason="needs a torch with oneDNN and MKL",
)


def test_every_call_is_tied_and_has_a_direction(profile):
    calls = profile.primitives[profile.primitives["kind"] != "reorder"]
    assert calls.groupby(["kind", "direction", "op"])["calls"].sum().to_dict() == {
        ("convolution", "forward", "aten::mkldnn_convolution"): 8,
        ("convolution", "backward_data", "aten::convolution_backward"): 4,
        ("convolution", "backward_weights", "aten::convolution_backward"): 8,
        ("gemm", "forward", "aten::addmm"): 4,
        ("gemm", "backward_data", "aten::mm"): 4,
        ("gemm", "backward_weights", "aten::mm"): 4,
    }
    assert profile.primitives["op"].notna().all()
    for call in calls[calls["kind"] == "convolution"].itertuples():
        assert f"[16, {named_sizes(call.problem)['ic']}, 3, 3]" in call.op_shapes
    assert 0 < profile.stats.onednn_ms + profile.stats.mkl_ms < profile.wall_ms


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [16, 600])
def test_attention_keeps_its_own_products(causal, length):
    # The width equals the head size, so sizes alone cannot tell these operators apart.
    tokens, project = torch.ones(1, 2, length, 16, requires_grad=True), nn.Linear(16, 16)
    with dl.record() as r:
        mixed = project(tokens)
        for _ in range(2):
            mixed = nn.functional.scaled_dot_product_attention(
                mixed, mixed, mixed, is_causal=causal
            )
            mixed = project(mixed)
        mixed.sum().backward()
    calls = r.profile.primitives
    assert calls["op"].notna().all()
    flops = calls.groupby("op")["flops"].sum()
    one_product = 2 * 2 * length * 16 * 16
    assert (flops["aten::addmm"], flops["aten::mm"]) == (3 * one_product, 6 * one_product)


def test_other_mkl_routines_are_tied():
    square, stack = torch.eye(32) + 1, torch.ones(4, 32, 32)
    with dl.record() as r:
        torch.bmm(stack, stack)
        torch.linalg.inv(square)
        square @ square[0]
        square[0] @ square[0]
        torch.fft.rfft(square)
        torch.linalg.svdvals(square)
    ops = r.profile.primitives.groupby("kind")["op"].first()
    assert ops["gemm_batch"] == "aten::bmm"
    assert "lu_factor" in ops["getrf"]
    assert "svd" in ops["gesdd"]
    assert (ops["gemv"], ops["dot"], ops["fft"]) == ("aten::addmv_", "aten::dot", "aten::_fft_r2c")
    assert r.profile.primitives.set_index("kind").loc["gemm_batch", "flops"] == 2 * 4 * 32**3


def test_nothing_of_ours_is_printed_and_all_else_is(capfd):
    convolution, images = nn.Conv2d(3, 8, 3), torch.ones(2, 3, 8, 8)
    with dl.record():
        convolution(images)
        os.write(1, b"descriptor\n")
        subprocess.run(["echo", "subprocess"], check=True)
        ctypes.CDLL(None).printf(b"from C, with no newline")
        images @ images
        os.write(2, b"error\n")
    convolution(images)
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr() == ("descriptor\nsubprocess\nfrom C, with no newline", "error\n")


@pytest.mark.slow
def test_a_process_that_was_already_verbose_stays_so_and_is_still_tied():
    script = """
import ctypes, torch, dlprof_jupyter as dl
from dlprof_jupyter.torch_compat import library_verbosity
library_verbosity._onednn_state = lambda: None  # As without symbols: timestamps stay off.
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GELU(), torch.nn.Conv2d(8, 16, 3))
images = torch.ones(2, 3, 16, 16)
model(images)
with torch.profiler.profile():
    pass
ctypes.CDLL(None).fflush(None)
print("start", flush=True)
print("start", file=__import__("sys").stderr, flush=True)
with dl.record() as r:
    for _ in range(2):
        model(images).sum().backward()
calls = r.profile.primitives
assert calls["op"].notna().all(), calls
convolutions = calls[calls["kind"] == "convolution"]
assert convolutions["calls"].sum() == 10
for call in convolutions.itertuples():
    assert ("[8, 3, 3, 3]" if "ic3oc8" in call.problem else "[16, 8, 3, 3]") in call.op_shapes
    assert ("backward" in call.op) == ("backward" in call.direction)
print("end", flush=True)
model(images)
"""
    environment = {**os.environ, "ONEDNN_VERBOSE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "start\nend\nonednn_verbose" in done.stdout
    assert ",create:" not in done.stdout
    assert done.stderr.endswith("start\n")


@pytest.mark.slow
def test_a_torch_without_the_libraries_says_so(monkeypatch):
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mkldnn.m, "is_available", lambda: False)
    with dl.record() as r:
        torch.ones(8, 8) @ torch.ones(8, 8)
    assert "no oneDNN" in repr(r.profile)
    assert "no MKL" in repr(r.profile)
    assert r.profile.stats.mkl_ms is r.profile.stats.onednn_ms is None
    assert r.profile.primitives.empty


def test_calls_from_all_threads_of_an_operator_count_once():
    line = "onednn_verbose,v1,{:f},ukernel,exec,cpu,brgemm,,undef,,5\n"
    with dl.record() as r:
        now = time.time() * 1e3
        for start in (now, now, now + 1, now + 1, now + 10):
            ctypes.CDLL(None).printf(line.format(start).encode())
        time.sleep(0.02)
    assert r.profile.stats.onednn_ms == pytest.approx(11, abs=0.01)
    calls = r.profile.primitives
    assert (calls["calls"].sum(), calls["total_ms"].sum()) == (5, pytest.approx(11, abs=0.01))


def test_a_slow_caller_does_not_take_its_solvers_call():
    spans = {"aten::_linalg_solve_ex": (0, 9000), "aten::linalg_lu_factor_ex": (5000, 7000)}
    tree = CallTree(Event(Signature(name, shapes=[[8, 8]]), 0, *spans[name]) for name in spans)
    tied = OrderMatcher(tree.events).tie(Timed("exec", LibraryCall("mkl", "getrf"), 0.001))
    assert tied.signature.name == "aten::linalg_lu_factor_ex"


def test_solvers_in_a_row_keep_their_own_routines():
    square = torch.eye(16) + 1
    with dl.record() as r:
        for name in ("inv", "qr", "svd", "eigh", "eig", "det", "cholesky"):
            getattr(torch.linalg, name)(square)
    ops = r.profile.primitives.groupby("kind")["op"].agg(set)
    wanted = {"getrf": "linalg_lu_factor_ex", "geqrf": "linalg_qr", "gesdd": "_linalg_svd"}
    wanted |= {"syevd": "_linalg_eigh", "geev": "linalg_eig", "potrf": "linalg_cholesky_ex"}
    assert {kind: ops[kind] for kind in wanted} == {k: {f"aten::{n}"} for k, n in wanted.items()}


def test_mkl_calls_from_all_threads_take_no_longer_than_their_operator():
    values = torch.randn(4, 8, 256, 64)
    with dl.record(full=True) as recording:
        torch.nn.functional.scaled_dot_product_attention(values, values, values)
    profile = recording.profile
    rows = profile.primitives[profile.primitives["library"] == "mkl"]
    assert 0 < rows["total_ms"].sum() == pytest.approx(profile.stats.mkl_ms, rel=0.01)
    assert rows["total_ms"].sum() <= profile.ops["total_ms"].max()
