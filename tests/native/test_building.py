"""The native code is built once for each torch, and nothing needs it."""

import importlib
import signal
import threading

import psutil
import pytest
import torch

import dlprof_jupyter as dl
from dlprof_jupyter.native import building, loading
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.remedy import NotApplicable


@pytest.fixture
def sources(tmp_path, monkeypatch):
    # It reads `CXX` once, and later tests need the real one.
    importlib.import_module("torch._inductor.config")
    (folder := tmp_path / "cpp").mkdir()
    (folder / "tiny.cpp").write_text("int tiny() { return 1; }")
    monkeypatch.setattr(building, "_SOURCES", folder)
    monkeypatch.setattr(loading, "_found", {})
    monkeypatch.setenv("DLPROF_CACHE", str(tmp_path / "my cache"))
    return folder


def test_a_build_serves_only_its_own_torch_processor_and_source(sources, monkeypatch):
    files = [building.built("tiny")]
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert building.built("tiny") == files[0]
    monkeypatch.setattr(torch.version, "git_version", "another")
    files.append(building.built("tiny"))
    other = "AVX2" if torch.backends.cpu.get_cpu_capability() == "DEFAULT" else "DEFAULT"
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: other)
    files.append(building.built("tiny"))
    (sources / "new.h").write_text("// A header.")
    files.append(building.built("tiny"))
    assert sorted(files) == sorted(files[0].parent.iterdir())


def test_without_a_compiler_the_trial_says_so_and_lamb_still_steps(sources, monkeypatch):
    for name in ("kernels", "lamb"):
        (sources / f"{name}.cpp").touch()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(NotApplicable, match="no-such-compiler was not found"):
        REMEDIES["tuned_kernels"].plan(None, None)
    with pytest.raises(dl.DlprofError, match="compiler"):
        dl.apply_remedies(tuned_kernels=True)
    weight = torch.ones(3, requires_grad=True)
    weight.grad = torch.ones(3)
    dl.nn.Lamb([weight], lr=0.1).step()
    assert weight.tolist() == pytest.approx([0.9] * 3)


def test_each_failure_names_its_cause(sources, monkeypatch, tmp_path):
    (sources / "broken.cpp").write_text("int broken() { return unheard_of; }")
    assert "unheard_of" in loading.obstacle("broken")
    monkeypatch.setenv("DLPROF_CACHE", str(sources / "tiny.cpp"))
    assert "could not be built" in loading.obstacle("tiny")


def test_a_damaged_library_is_built_again(sources):
    building.built("tiny").write_bytes(b"half")
    assert loading.obstacle("tiny") is None


def test_an_interrupt_ends_the_compiler_and_leaves_no_file(sources, tmp_path):
    (sources / "slow.cpp").write_text("#include <ATen/ATen.h>")
    building.header_flags()
    timer = threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        loading.library("slow")
        timer.cancel()
    assert not list((tmp_path / "my cache" / building.FOLDER).iterdir())
    compilers = [one for one in psutil.process_iter(["cmdline"]) if str(sources) in str(one.info)]
    assert not psutil.wait_procs(compilers, 2)[1]
