import subprocess
import sys
import time

from dlprof_jupyter.base.progress import progress_bar


def test_a_bar_shows_before_its_first_update_and_is_wiped(capsys):
    def printed():
        # Which stream it takes depends on whether ipykernel has been imported.
        return "".join(capsys.readouterr())

    with progress_bar("Waiting", 1):
        assert any(time.sleep(0.1) or "Waiting" in printed() for _ in range(300))
    assert printed().endswith(" \r")


def test_a_progress_bar_leaves_the_start_method_to_the_user():
    script = """
import multiprocessing
from dlprof_jupyter.base.progress import progress_bar
progress_bar("Waiting", 1).close()
multiprocessing.set_start_method("spawn")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
