"""The user's own oneDNN and MKL logs, in real processes: each library reads its setting once."""

import json
import os
import re
import subprocess
import sys

import pytest

from dlprof_jupyter.torch_compat import library_verbosity

pytestmark = pytest.mark.skipif(
    not (library_verbosity._onednn_state() and library_verbosity._mkl_file_name()),
    reason="needs a torch with oneDNN, MKL and their symbols",
)

SCRIPT = """
import ctypes, json, sys, torch, dlprof_jupyter as dl
from dlprof_jupyter.torch_compat import library_verbosity

if sys.argv[1] == "stripped":
    library_verbosity._onednn_state = library_verbosity._mkl_file_name = lambda: None

def work(size):
    images = torch.ones(2, 3, size, size)
    torch.nn.functional.gelu(torch.conv2d(images, torch.ones(8, 3, 3, 3)))
    images[0, 0] @ images[0, 0]
    ctypes.CDLL(None).fflush(None)
    print("=====", flush=True)

work(20), work(21)
with dl.record() as r:
    work(22)
work(23)
profile, kinds = r.profile, r.profile.primitives["kind"]
stats = [profile.stats.onednn_ms, profile.stats.mkl_ms]
print(json.dumps([stats, sorted(set(kinds) - {"reorder"}), profile.notes]))
"""


def run(build, tmp_path, variables):
    command = [sys.executable, "-c", SCRIPT, build]
    output = subprocess.check_output(command, env=os.environ | variables, cwd=tmp_path, text=True)
    _, before, during, after, facts = output.split("=====\n")
    assert not during
    assert shapes_of(before) == shapes_of(after)
    return before, *json.loads(facts)


def shapes_of(text):
    return {re.sub(r"0x\w+|[\d.]+(e-\d+|[num]s)?", "0", line)[:50] for line in text.splitlines()}


@pytest.mark.parametrize(
    ("variables", "sign"),
    [
        ({"ONEDNN_VERBOSE": "dispatch", "MKL_VERBOSE": "1"}, "create:dispatch"),
        ({"DNNL_VERBOSE": "profile_exec,filter=eltwise"}, "exec,cpu,eltwise"),
        ({"ONEDNN_VERBOSE": "filter=matmul"}, ""),
    ],
)
@pytest.mark.slow
def test_every_call_is_recorded_and_the_setting_holds_afterwards(tmp_path, variables, sign):
    before, times, kinds, _ = run("whole", tmp_path, variables)
    assert sign in before
    assert all(times)
    assert kinds == ["convolution", "eltwise", "gemm"]


@pytest.mark.parametrize("build", ["whole", "stripped"])
@pytest.mark.slow
def test_mkls_own_file_goes_on(tmp_path, build):
    variables = {"MKL_VERBOSE": "1", "MKL_VERBOSE_OUTPUT_FILE": "mkl.log"}
    _, (_, mkl_ms), _, notes = run(build, tmp_path, variables)
    sizes = re.findall(r"GEMM\(N,N,(\d+)", (tmp_path / "mkl.log").read_text())
    if build == "whole":
        assert mkl_ms
        assert sizes == ["20", "21", "23"]
    else:
        assert mkl_ms is None
        assert "MKL_VERBOSE_OUTPUT_FILE" in "".join(notes)
        assert sizes[-2:] == ["22", "23"]


@pytest.mark.slow
def test_a_filter_that_cannot_be_lifted_makes_the_time_unknown(tmp_path):
    variables = {"ONEDNN_VERBOSE": "1,filter=eltwise"}
    _, (onednn_ms, _), kinds, notes = run("stripped", tmp_path, variables)
    assert (onednn_ms, kinds) == (None, ["gemm"])
    assert "ONEDNN_VERBOSE=1,filter=eltwise" in "".join(notes)
