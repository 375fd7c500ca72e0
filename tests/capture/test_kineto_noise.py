import os

import torch

import dlprof_jupyter as dl
from dlprof_jupyter.torch_compat.kineto_noise import kineto_lines_dropped


def test_a_missing_gpu_is_not_reported_as_an_error(capfd):
    with kineto_lines_dropped():
        os.write(2, b"ERROR:1:1 DeviceProperties.cpp:56] gpuGetDeviceCount failed with code 35\n")
        os.write(2, b"the user's own\n")
    assert capfd.readouterr().err == "the user's own\n"


def test_freeing_what_is_older_than_the_recording_prints_nothing(capfd):
    older = [torch.ones(100) for _ in range(1001)]
    with dl.record(memory=True):
        older.clear()
    assert capfd.readouterr().err == ""
