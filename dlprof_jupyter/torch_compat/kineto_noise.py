"""Keeps Kineto's own messages out of the user's output."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from dlprof_jupyter.base.c_streams import held_back

# Another thread may write just before one of these, and between it and its newline.
_STAMPED = re.compile(
    rb"(USDT|STAGE):\d{4}-\d\d-\d\d [^\]\n]*\] "
    rb"(profiler_st(art|op)|Completed Stage: (Warm Up|Collection|Post Processing))\n?"
)
# The last two are harmless "ERROR"s: from a CUDA build of torch on a machine without a GPU, and
# from any thread but the one that imported torch.
_NOISE = re.compile(
    rb"^USDT:|^STAGE:|profiler_kineto|gpuGetDeviceCount failed|External init callback must run"
)


@contextmanager
def kineto_lines_dropped() -> Iterator[None]:
    """Kineto reports each start and stop on descriptor 2, whatever the log level is by then."""
    # It holds the interpreter lock meanwhile, and C++ flushes stdout before it writes to stderr.
    with held_back(1), held_back(2, _without_noise):
        yield


def _without_noise(text: bytes) -> bytes:
    lines = _STAMPED.sub(b"", text).splitlines(keepends=True)
    return b"".join(line for line in lines if not _NOISE.search(line))
