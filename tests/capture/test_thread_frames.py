"""Looking at other threads cannot hang the process, and leaves the collector as it was."""

import gc
import os
import subprocess
import sys
import threading
import time

from dlprof_jupyter.capture import thread_frames

# A collection in the sampling thread gives way, as any finalizer may, and starting a thread needs
# the lock that `sys._current_frames` holds.
SCRIPT = """
import gc, threading, time
import dlprof_jupyter as dl

def give_way(phase, _):
    if threading.current_thread().name == "dlprof-stacks":
        time.sleep(0.001)

def down(depth):
    if depth:
        return down(depth - 1)
    (thread := threading.Thread()).start()
    thread.join()

with dl.record() as recording:
    gc.callbacks.append(give_way)
    gc.set_threshold(1, 10**6, 10**6)
    end = time.monotonic() + 2
    while time.monotonic() < end:
        down(30)
    gc.callbacks.remove(give_way)
assert gc.get_threshold() == (1, 10**6, 10**6)
gc.set_threshold(700)
assert len(recording.profile.lines)
"""


def test_a_collection_during_a_look_does_not_deadlock(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    assert subprocess.run([sys.executable, script], timeout=120).returncode == 0


def test_a_child_forked_during_a_look_still_collects(monkeypatch):
    before, looking = gc.get_threshold(), threading.Event()
    monkeypatch.setattr(thread_frames, "_with_callers", lambda _: (looking.set(), time.sleep(0.2)))
    (thread := threading.Thread(target=thread_frames.current_frames)).start()
    looking.wait()
    if not (child := os.fork()):
        os._exit(gc.get_threshold() != before)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
