"""Keeps Kineto's own messages out of the user's output."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

# The last is an "ERROR" from a CUDA build of torch on a machine without a GPU.
_NOISE = re.compile(rb"^USDT:|^STAGE:|profiler_kineto|gpuGetDeviceCount failed")


@contextmanager
def kineto_lines_dropped() -> Iterator[None]:
    """Kineto reports each start and stop on descriptor 2, whatever the log level is by then."""
    try:
        real = os.dup(2)
    except OSError:
        yield
        return
    # Linux is not enough: conda builds Python without it.
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("dlprof"), "r+b") if in_memory else tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real, 2)
            os.close(real)
            held.seek(0)
            for line in held:
                if not _NOISE.search(line):
                    os.write(2, line)
