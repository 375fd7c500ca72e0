from pathlib import Path

import nbformat
import pytest

from dlprof_jupyter.machine.topology import read_topology

QUICKLY = "import dlprof_jupyter.tuning.scale_out.scaling as s; s._MOST_SECONDS = 0.3"


def run_example(kernel, name):
    notebook = nbformat.read(Path(__file__).parents[2] / f"examples/{name}.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    results = [kernel.run(cell.source) for cell in cells]
    assert [result.traceback for result in results] == [""] * len(results)
    return results


@pytest.mark.skipif(read_topology().usable < 2, reason="two ranks need two cores")
def test_the_example_of_scaling_out(kernel):
    kernel.run(QUICKLY)
    _, scaled, time, network, simulated, plan = run_example(kernel, "scaling_out")
    assert "torchrun --standalone" in scaled.displays[0]["text/plain"]
    assert kernel.run("batch, set(scaling.table.strong_basis)").value == "(256, {'measured'})"
    assert "with a local batch of" in time.value
    assert all(kind in network.value for kind in ("all_reduce", "all_gather", "all_to_all"))
    assert "8 ranks, each with its own batch" in simulated.value
    assert "local_search" in plan.value


def test_the_example_of_a_gpu_trace(kernel):
    _, rebuilt, what_ifs = run_example(kernel, "gpu_trace")
    assert "simulates to 3.69 ms" in rebuilt.value and "As it ran: 3.69 ms" in rebuilt.value
    assert "four times the bandwidth    3.01 ms" in what_ifs.printed


@pytest.mark.parametrize(
    "cell",
    [
        "%%dlscale --model nowhere\nmodel(x)",
        "%%dlscale -o 1a\nmodel(x)",
        "%%dlscale --layouts two\nmodel(x)",
        "%%dlscale --layouts 9999x1\nmodel(x)",
        "%%dlscale\n1 + 1",
    ],
)
def test_misuse_is_a_usage_error(kernel, cell):
    assert kernel.run(cell).error == "UsageError"
