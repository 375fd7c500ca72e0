import shutil
import subprocess
import sys

import pytest
import threadpoolctl

# In a process of its own, since a library cannot be unloaded.
ASK = """import sys
from dlprof_jupyter.threads import openmp
print(openmp.runtime().is_torchs(), openmp.OpenMp(sys.argv[1]).is_torchs())"""


@pytest.mark.slow
def test_a_runtime_that_torch_does_not_call_is_told_apart(tmp_path):
    """Torch's own becomes such a one when Intel's or LLVM's is preloaded."""
    loaded = [one["filepath"] for one in threadpoolctl.threadpool_info()]
    gomp = next((path for path in loaded if "libgomp" in path), None)
    if gomp is None:
        pytest.skip("this torch does not use GNU OpenMP")
    command = [sys.executable, "-c", ASK, shutil.copy(gomp, tmp_path)]
    assert subprocess.check_output(command, text=True).split() == ["True", "False"]
