import pytest

from dlprof_jupyter.machine.topology import read_topology


@pytest.fixture(scope="session")
def two_cores():
    if read_topology().usable < 2:
        pytest.skip("two ranks need two cores")
