"""Direct calls into the OpenMP runtime and MKL that torch is linked to."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

from dlprof_jupyter.torch_compat.kernels import EXTENSION_PATH

_SOFT_PAUSE = 1


class OpenMp:
    def __init__(self, path: str | None) -> None:
        # Calls through PyDLL keep the interpreter lock, which is cheaper for short ones.
        short, blocking = ctypes.PyDLL(path), ctypes.CDLL(path)
        self._set_threads = short.omp_set_num_threads
        self._set_mkl_threads = getattr(
            ctypes.PyDLL(EXTENSION_PATH), "MKL_Set_Num_Threads_Local", None
        )
        self._most_threads = short.omp_get_max_threads
        self.member: Callable[[], int] = short.omp_get_thread_num
        self.team_size: Callable[[], int] = short.omp_get_num_threads
        self.start_team = blocking.GOMP_parallel_start
        """Takes a C function, its argument and a size. The caller becomes member 0 and goes on."""
        self.join_team = blocking.GOMP_parallel_end
        self._pause = getattr(blocking, "omp_pause_resource_all", None)

    def use_threads(self, count: int) -> None:
        """For this thread only.

        `torch.set_num_threads` would also empty oneDNN's caches, and change the default for
        threads that start later.
        """
        self._set_threads(count)
        if self._set_mkl_threads is not None:
            self._set_mkl_threads(count)

    def is_torchs(self) -> bool:
        before = torch.get_num_threads()
        own = self._most_threads()
        self._set_threads(before + 1)
        follows = torch.get_num_threads() == before + 1
        self._set_threads(own)
        return follows

    def rest(self) -> None:
        """Stops this thread's idle team from spinning. The next parallel operator restarts it."""
        if self._pause is not None:
            self._pause(_SOFT_PAUSE)


@cache
def runtime() -> OpenMp | None:
    """The one that torch really calls: its own, unless another was preloaded."""
    for path in (EXTENSION_PATH, None):
        with suppress(OSError, AttributeError, TypeError):
            if (found := OpenMp(path)).is_torchs():
                return found
    return None
