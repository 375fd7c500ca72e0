"""Keeps Kineto's own messages out of the user's output."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from dlprof_jupyter.base.c_streams import scratch_file, wait_for_stderr

# The last is an "ERROR" from a CUDA build of torch on a machine without a GPU.
_NOISE = re.compile(rb"^USDT:|^STAGE:|profiler_kineto|gpuGetDeviceCount failed")
# One of these may follow another thread's unfinished line.
_STAMPED = re.compile(rb"(USDT|STAGE):\d{4}-\d\d-\d\d [^\n]*\n?")


@contextmanager
def kineto_lines_dropped() -> Iterator[None]:
    """Kineto reports each start and stop on descriptor 2, whatever the log level is by then."""
    try:
        real = os.dup(2)
    except OSError:
        yield
        return
    with scratch_file() as held:
        os.dup2(held.fileno(), 2)
        try:
            # Kineto would wait for it while holding the interpreter lock.
            wait_for_stderr()
            yield
        finally:
            os.dup2(real, 2)
            os.close(real)
            wait_for_stderr()
            held.seek(0)
            with open(2, "wb", closefd=False) as stderr:
                lines = (_STAMPED.sub(b"", line) for line in held)
                stderr.writelines(line for line in lines if not _NOISE.search(line))
