"""The example notebooks, in a real kernel."""

from pathlib import Path

import nbformat
import pytest

from dlprof_jupyter.machine.topology import read_topology

pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parents[2]
QUICKLY = "import dlprof_jupyter.distributed.scaling as s; s._MOST_SECONDS = 0.3"


def keep_only_remedies(kernel, *names):
    """Less work rather than less time, so that a busy machine does not run out of budget."""
    kernel.run("from dlprof_jupyter.optimization.catalogue import REMEDIES")
    assert kernel.run(f"for name in REMEDIES.keys() - {names}: del REMEDIES[name]").error is None


def run_example(kernel, name, first_cell=None):
    notebook = nbformat.read(PROJECT / f"examples/{name}.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    cells[0].source = first_cell or cells[0].source
    results = [kernel.run(cell.source) for cell in cells]
    for result in results:
        assert not result.traceback, result.traceback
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
    assert "simulates to 3.69 ms" in rebuilt.value and "Rank 1  3.69 ms  2.76 ms" in rebuilt.value
    assert "four times the bandwidth    3.01 ms" in what_ifs.printed


def test_the_quickstart(fresh_kernel):
    keep_only_remedies(fresh_kernel, "channels_last")
    _, profiled, _, optimized, *_ = run_example(fresh_kernel, "quickstart")
    assert "40 steps" in profiled.displays[0]["text/plain"]
    assert "channels_last" in optimized.displays[0]["text/plain"]


def test_the_example_of_retinanet(fresh_kernel):
    keep_only_remedies(fresh_kernel, "allocator", "focal_loss", "fold_norm")
    smaller = "SIZE, CLASSES, BUDGET = 64, 40, 120"
    *_, profiled, optimized, _, _, compared, code = run_example(fresh_kernel, "retinanet", smaller)
    assert "Efficiency" in profiled.displays[1]["text/plain"]
    assert "allocator" in optimized.value and "different results" not in optimized.value
    assert "backward" in compared.value
    assert fresh_kernel.run(f"result.undo()\n{code.printed}").error is None
