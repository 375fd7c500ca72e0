"""The modes that torch keeps for each thread, carried over to another thread."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C


class ThreadModes:
    """Those of the thread that makes this: gradients, inference, autocast and dispatch keys."""

    def __init__(self) -> None:
        self._keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")

    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        with _C._InferenceMode(self._inference), _C._ForceDispatchKeyGuard(*self._keys):
            _C._set_grad_enabled(self._grad)
            if self._autocast:
                torch.set_autocast_dtype("cpu", self._autocast)
                # Nothing on this thread would empty the cache when the weights change.
                torch.set_autocast_cache_enabled(False)
            function(*arguments)
