"""The processor's own event counters, through Linux's perf_event_open."""

import ctypes
import errno
import os
import platform
import struct
import sys
from collections.abc import Mapping

# Event type and number, from linux/perf_event.h.
HARDWARE_EVENTS = {"cycles": (0, 0), "instructions": (0, 1), "last_level_misses": (0, 3)}
_SYSTEM_CALLS = {"x86_64": 298, "aarch64": 241}
_ATTRIBUTE_BYTES = 64
_WITH_TIMES = 0b11
_INHERITED_IN_USER_MODE = 1 << 1 | 1 << 5 | 1 << 6
_CLOSE_ON_EXEC = 8
# Each thread needs a descriptor for each event, and most must be left to the user's code.
_SHARE_OF_DESCRIPTORS = 0.25


class Counters:
    """Counts user-mode events of every thread, and of the threads and processes that they start."""

    def __init__(self, events: Mapping[str, tuple[int, int]] = HARDWARE_EVENTS) -> None:
        self.refusal: str | None = None
        """Why nothing is counted."""
        self._descriptors: list[tuple[str, int]] = []
        if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS:
            self.refusal = "they are read only on Linux, on x86-64 and AArch64"
            return
        try:
            self._open_all(events)
        except OSError as error:
            self.close()
            self.refusal = _explained(error)

    def read(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        try:
            for name, descriptor in self._descriptors:
                count, enabled, running = struct.unpack("3Q", os.read(descriptor, 24))
                # With more events than counters the kernel takes turns, and says for how long.
                if running:
                    totals[name] = totals.get(name, 0) + count * enabled // running
        except (OSError, struct.error):
            return {}
        return totals

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop()[1])

    def _open_all(self, events: Mapping[str, tuple[int, int]]) -> None:
        threads = os.listdir("/proc/self/task")
        if len(threads) * len(events) > _SHARE_OF_DESCRIPTORS * os.sysconf("SC_OPEN_MAX"):
            raise OSError(errno.EMFILE, "too many threads for the limit on open files")
        library = ctypes.CDLL(None, use_errno=True)
        for name, (kind, number) in events.items():
            fields = (kind, _ATTRIBUTE_BYTES, number, 0, 0, _WITH_TIMES, _INHERITED_IN_USER_MODE)
            attribute = ctypes.create_string_buffer(struct.pack("2I5Q", *fields), _ATTRIBUTE_BYTES)
            call = ctypes.c_long(_SYSTEM_CALLS[platform.machine()])
            for thread in threads:
                target = map(ctypes.c_long, (int(thread), -1, -1, _CLOSE_ON_EXEC))
                descriptor = library.syscall(call, attribute, *target)
                if descriptor >= 0:
                    self._descriptors.append((name, descriptor))
                elif (code := ctypes.get_errno()) != errno.ESRCH:
                    raise OSError(code, os.strerror(code))


def _explained(error: OSError) -> str:
    if error.errno in (errno.EACCES, errno.EPERM):
        return "the system does not grant them (kernel.perf_event_paranoid, or a container's rules)"
    if error.errno in (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP, errno.ENOSYS):
        return "this machine offers none, as is usual in a virtual machine"
    return f"opening them failed ({error.strerror})"
