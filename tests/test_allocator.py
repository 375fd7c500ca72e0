import json
import os
import subprocess
import sys

import pytest

from dlprof_jupyter.machine.allocator import KEEP_MEMORY, is_glibc

pytestmark = pytest.mark.skipif(not is_glibc(), reason="these settings are glibc's")

SCRIPT = """
import ctypes, json, resource, sys
from concurrent.futures import ThreadPoolExecutor
from dlprof_jupyter.machine import allocator

ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # No huge pages, so that each page is a fault.

def step():
    return [bytearray(megabytes << 20) for megabytes in (40, 40, 20, 5, 40)]

def faults_and_verdict():
    step(), step()
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    step()
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before
    allocator._seen_to_keep = False
    return faults, allocator.keeps_memory()

early, late = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
early.submit(lambda: len(step())).result()
exec(sys.argv[1])
threads = [pool.submit(faults_and_verdict).result() for pool in (early, late)]
print(json.dumps([faults_and_verdict(), *threads]))
"""
MAIN_ONLY = {name: text for name, text in KEEP_MEMORY.items() if name != "MALLOC_TOP_PAD_"}


@pytest.mark.parametrize(
    ("code", "variables", "kept"),
    [
        ("", {}, [False, False, False]),
        ("allocator.keep_memory()", {}, [True, True, True]),
        ("", KEEP_MEMORY, [True, True, True]),
        ("", MAIN_ONLY, [True, False, False]),
        ("", {"MALLOC_MMAP_MAX_": "0"}, [False, False, False]),
    ],
)
@pytest.mark.slow
def test_memory_is_kept_on_the_main_thread_an_older_and_a_newer_one(code, variables, kept):
    plain = {name: text for name, text in os.environ.items() if not name.startswith("MALLOC_")}
    command = [sys.executable, "-c", SCRIPT, code]
    seen = json.loads(subprocess.check_output(command, env=plain | variables))
    assert [faults < 100 for faults, _ in seen] == kept
    assert [verdict for _, verdict in seen] == kept
