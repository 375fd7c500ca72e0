import os

from dlprof_jupyter.torch_compat.kineto_noise import kineto_lines_dropped


def test_a_missing_gpu_is_not_reported_as_an_error(capfd):
    with kineto_lines_dropped():
        os.write(2, b"ERROR:1:1 DeviceProperties.cpp:56] gpuGetDeviceCount failed with code 35\n")
        os.write(2, b"the user's own\n")
    assert capfd.readouterr().err == "the user's own\n"
