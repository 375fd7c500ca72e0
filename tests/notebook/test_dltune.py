import pytest
import torch

import dlprof_jupyter as dl

READ = """from threadpoolctl import threadpool_info
{torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())}"""


def test_setting_warning_and_resetting(kernel):
    before = kernel.run(READ).value
    assert "intra=1 " in kernel.run("%dltune intra=1").printed
    assert kernel.run(READ).value == "{1}"
    crowded = kernel.run("%dltune intra=900")
    assert "900 intra-op threads exceed the " in crowded.printed
    assert kernel.run("torch.get_num_threads()").value == "900"
    kernel.run("%dltune reset")
    assert kernel.run(READ).value == before


@pytest.mark.parametrize(
    "arguments",
    [
        "intra=1 inter=0",
        "intra=abc",
        "intra=1 cores=2",
        "intra=1.5",
        "intra=99999",
        "4",
        "reset intra=1",
    ],
)
def test_bad_arguments_change_nothing(kernel, arguments):
    before = kernel.run(READ).value
    result = kernel.run(f"%dltune {arguments}")
    assert result.error == "UsageError"
    assert "Usage: %dltune" in result.printed
    assert kernel.run(READ).value == before


def test_the_inter_op_pool_is_fixed_once(fresh_kernel):
    run = fresh_kernel.run
    default = int(run("torch.get_num_interop_threads()").value)
    run(f"%dltune inter={default}")
    for _ in range(2):
        result = run(f"%dltune inter={default + 1}")
        assert f"inter={default + 1}" in result.printed
        assert "Eager PyTorch does not use" in result.printed and "stay at" not in result.printed
    refused = run(f"%dltune intra=1 inter={default + 2}")
    assert refused.error is None
    assert f"intra=1 inter={default + 1}" in refused.printed
    assert "once per process" in refused.printed


def test_bare_dltune_shows_sliders(kernel):
    result = kernel.run("%dltune")
    assert "usable" in result.printed
    assert "application/vnd.jupyter.widget-view+json" in result.displays[0]


def test_set_threads_reports_and_warns():
    before = torch.get_num_threads()
    try:
        assert dl.set_threads(intra=1).intra == torch.get_num_threads() == 1
        with pytest.warns(UserWarning, match="exceed"):
            dl.set_threads(intra=dl.set_threads().usable_cores + 1)
        for bad in (0, True, 1.0, "2"):
            with pytest.raises(dl.DlprofError, match="whole number"):
                dl.set_threads(intra=bad)
    finally:
        torch.set_num_threads(before)
