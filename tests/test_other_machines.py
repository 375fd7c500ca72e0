"""Apple Silicon, Arm Linux and Windows, as far as a fake of each can show."""

import mmap
import os
import subprocess
import sys

import psutil
import pytest
import torch

import dlprof_jupyter as dl
from dlprof_jupyter.base.dtypes import item_bytes
from dlprof_jupyter.machine import allocator, processes, topology
from dlprof_jupyter.threads.guideline import recommendations


def test_an_m2_is_not_told_to_use_its_efficiency_cores(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(topology, "_apples_fast_cores", lambda: 4)
    machine = topology.read_topology()
    assert (machine.usable, machine.fast_cores) == (8, 4)
    assert recommendations(1, machine)[0].threads == 4


@pytest.mark.skipif(not allocator.is_glibc(), reason="it asks glibc")
def test_memory_from_another_allocator_is_not_taken_for_glibcs():
    assert allocator.serves(bytes)
    assert not allocator.serves(lambda size: mmap.mmap(-1, size))


def test_msvcs_names_of_types():
    names = ("struct c10::BFloat16", "struct c10::complex<struct c10::Half>", "class c10::Half")
    assert list(map(item_bytes, names)) == [2, 4, 2]


def test_scaling_is_imported_without_the_modules_of_unix():
    code = """import sys, torch.distributed.run, scipy.special, pandas, psutil
sys.modules["resource"], sys.platform = None, "win32"
import dlprof_jupyter.distributed.on_ranks"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_process_groups_the_whole_tree_is_ended(monkeypatch):
    with subprocess.Popen(["sh", "-c", "sleep 60 & echo $!; wait"], stdout=subprocess.PIPE) as top:
        child = psutil.Process(int(top.stdout.readline()))
        monkeypatch.setattr(sys, "platform", "win32")
        processes.kill_with_children(top.pid)
        assert top.stdout.read() == b""
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


def test_work_on_mps_is_awaited_and_its_times_are_explained(monkeypatch):
    waits = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 1)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: waits.append(len(waits)))
    with dl.record() as recording:
        torch.ones(3).exp()
        before_the_end = len(waits)
    assert 0 < before_the_end < len(waits)
    assert any("MPS is not recorded" in note for note in recording.profile.notes)
