"""The process-wide settings by which torch picks its CPU kernels."""

from typing import Any, NamedTuple

import torch

from dlprof_jupyter.torch_compat import onednn

_ONEDNN: Any = torch.backends.mkldnn


class KernelChoice(NamedTuple):
    onednn: bool
    precisions: tuple[str, ...]

    @classmethod
    def current(cls) -> "KernelChoice":
        return cls(_ONEDNN.enabled, onednn.float32_precisions())

    def apply(self) -> None:
        if self != self.current():
            _ONEDNN.enabled = self.onednn
            onednn.set_float32_precisions(self.precisions)
