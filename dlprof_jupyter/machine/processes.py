"""Processes that lead a group of their own. Windows has no such groups, so there it is the tree."""

import os
import signal
import sys
from contextlib import suppress

import psutil


def kill_with_children(leader: int) -> None:
    if sys.platform != "win32":
        os.killpg(leader, signal.SIGKILL)
        return
    with suppress(psutil.Error):
        for one in (*psutil.Process(leader).children(recursive=True), psutil.Process(leader)):
            with suppress(psutil.Error):
                one.kill()


def is_child_of(parent: int) -> bool:
    """On Windows an orphan keeps its parent's number, and a launcher may stand in between."""
    return psutil.pid_exists(parent) if sys.platform == "win32" else os.getppid() == parent
