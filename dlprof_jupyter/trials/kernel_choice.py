"""The process-wide settings by which torch picks its CPU kernels."""

from typing import Any, NamedTuple

import torch

_ONEDNN: Any = torch.backends.mkldnn
_KINDS = ("matmul", "conv", "rnn")


class KernelChoice(NamedTuple):
    onednn: bool
    precisions: tuple[str, ...]

    @classmethod
    def current(cls) -> "KernelChoice":
        return cls(_ONEDNN.enabled, tuple(getattr(_ONEDNN, kind).fp32_precision for kind in _KINDS))

    def apply(self) -> None:
        if self != self.current():
            _ONEDNN.enabled = self.onednn
            for kind, precision in zip(_KINDS, self.precisions, strict=True):
                getattr(_ONEDNN, kind).fp32_precision = precision
