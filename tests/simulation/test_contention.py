import pytest

from dlprof_jupyter.simulation.collectives import Network
from dlprof_jupyter.simulation.tasks import Operator, Task
from dlprof_jupyter.simulation.what_ifs import _beside_another_rank


@pytest.mark.parametrize(
    ("name", "size", "ms"),
    [("aten::add", 4000, 2 + 9 * 1.1), ("aten::add", 1e9, 20), ("aten::mm", 1e9, 11)],
)
def test_only_streaming_is_slowed_by_another_ranks_streaming(name, size, ms):
    network = Network(2, {}, _copy_bytes_per_ms=1000, _compute_slowdown=1.1, _memory_slowdown=2)
    task = Task("work", name, 10, operator=Operator(name, bytes=size), path=(name,))
    assert _beside_another_rank(task, network) == pytest.approx(ms)
