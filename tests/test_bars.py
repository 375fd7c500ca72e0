import subprocess
import sys


def test_a_progress_bar_leaves_the_start_method_to_the_user():
    script = """
import multiprocessing
from dlprof_jupyter.trials.progress import progress_bar
progress_bar("Waiting", 1).close()
multiprocessing.set_start_method("spawn")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
