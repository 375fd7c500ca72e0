import textwrap
import threading

import pytest
import torch

import dlprof_jupyter as dl

READ = """from threadpoolctl import threadpool_info
{torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())}"""


@pytest.mark.slow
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


@pytest.mark.slow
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
    assert f"Scheduler's pools: {default + 2};" in refused.printed
    assert f"torch's own inter-op pool: {default + 1}." in refused.printed
    assert "once per process" in refused.printed
    assert "Scheduler's pools: automatic" in run("%dltune reset").printed


TRAINING = """optimizer.zero_grad()
net(torch.randn(4, 8)).sum().backward()
optimizer.step()
"""
STATE = "repr((net.state_dict(), optimizer.state_dict(), hash(bytes(torch.get_rng_state()))))"


@pytest.fixture
def state(kernel):
    kernel.run("net = torch.nn.Linear(8, 2); optimizer = torch.optim.Adam(net.parameters())")
    kernel.run(TRAINING)
    yield kernel.run(STATE).value
    kernel.run("%dltune reset")


@pytest.mark.slow
def test_a_clear_winner_is_applied_and_training_is_untouched(kernel, state):
    # The copy's clock is planted: a step costs a millisecond for each thread.
    kernel.run("""%dltune intra=3
def plant_clock():
    from dlprof_jupyter.threads import step_copy
    step_copy.sample = lambda *_, **__: [float(torch.get_num_threads())]
from dlprof_jupyter.threads import process_options
process_options.options_here = lambda *_, **__: []""")
    result = kernel.run(f"%%dltune --budget 100 -o found\nplant_clock()\n{TRAINING}")
    assert "Running a copy" in result.printed and "Applied" in result.printed
    assert "intra=1 is faster than intra=3: 3.00×" in result.displays[0]["text/html"]
    assert kernel.run("found.intra, torch.get_num_threads()").value == "(1, 1)"
    assert kernel.run(STATE).value == state


@pytest.mark.slow
def test_a_whole_loop_is_tuned_on_a_few_of_its_batches(kernel, state):
    loop = f"for _ in range(10**7):\n{textwrap.indent(TRAINING, ' ')}"
    result = kernel.run(f"%%dltune --budget 25\n{loop}")
    assert result.error is None and "a few of its batches" in result.displays[0]["text/plain"]
    assert kernel.run(STATE).value == state


@pytest.mark.slow
def test_an_interrupted_search_leaves_nothing(kernel, state):
    def interrupt(text):
        if "Running a copy" in text:
            threading.Timer(1, kernel.manager.interrupt_kernel).start()

    result = kernel.run(f"%%dltune\n{TRAINING}import time; time.sleep(60)", on_print=interrupt)
    assert result.error == result.traceback == "KeyboardInterrupt"
    assert kernel.run(STATE).value == state
    assert kernel.run("import psutil; psutil.Process().children()").value == "[]"


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%dltune --budget soon\n1", "Usage: %%dltune"),
        ("%%dltune --budget -1\n1", "positive"),
        ("%%dltune intra=2\n1", "Usage: %%dltune"),
        ("%%dltune -o 2x\n1", "variable name"),
        ("%%dltune\nmissing_name", "NameError"),
    ],
)
def test_a_search_that_cannot_run_says_why(kernel, cell, message):
    result = kernel.run(cell)
    assert result.error == "UsageError" and message in result.printed


def test_bare_dltune_shows_sliders(kernel):
    result = kernel.run("%dltune")
    assert "usable" in result.printed
    assert "application/vnd.jupyter.widget-view+json" in result.displays[0]
    assert result.displays[0]["text/plain"].endswith("Use %dltune intra=N inter=N.")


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
