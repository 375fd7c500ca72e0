"""How a call is to be exported, and the keys under which the results are kept."""

from typing import NamedTuple

import torch
from torch import nn

from dlprof_jupyter.optimization.engines.calls import Form, digest_of
from dlprof_jupyter.optimization.engines.engine import Engine, has_wide_sums
from dlprof_jupyter.optimization.engines.libraries import version_of
from dlprof_jupyter.optimization.engines.model_state import ModelState
from dlprof_jupyter.optimization.engines.program import Precision

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Recipe(NamedTuple):
    engine: Engine
    precision: Precision = Precision.FULL
    in_float: tuple[str, ...] = ()
    """The layers that are not quantised, by their paths from the exported module."""

    @property
    def is_quantised(self) -> bool:
        return self.precision not in (Precision.FULL, Precision.BF16)

    def is_calibrated(self, module: nn.Module) -> bool:
        # Not for the one convolution that cuts an image into patches.
        convolutions = sum(isinstance(one, _CONVOLUTIONS) for one in module.modules())
        linears = sum(isinstance(one, nn.Linear) for one in module.modules())
        return self.engine.is_calibrated(self.precision, convolutions > linears)

    def unrounded(self) -> "Recipe":
        """The most exact way to run the same export."""
        return Recipe(self.engine) if self.engine.reads_onnx else self

    def within(self, path: str) -> "Recipe":
        prefix = f"{path}." if path else ""
        inner = (one.removeprefix(prefix) for one in self.in_float if one.startswith(prefix))
        return self._replace(in_float=tuple(inner))

    def key(self) -> str:
        versions = list(map(version_of, (*self.engine.needs, self.engine.quantiser)))
        # Which kernels are right, and which are fast, depends on the processor.
        machine = sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
        return digest_of(
            [self.engine.name, self.precision, sorted(self.in_float), versions, machine]
        )

    def needs_of_machine(self) -> str:
        """Equal wherever a saved export would give the same results."""
        if not self.engine.reads_onnx:
            return self.key()
        return "wide sums" if self.is_quantised and has_wide_sums() else ""

    def key_of_trace(self, state: ModelState, form: Form) -> str:
        packages = sorted({"torch", "onnxscript", "dlprof-jupyter", *state.packages})
        own = "onnx" if self.engine.reads_onnx else self.key()
        return digest_of([own, state.digest, form, list(map(version_of, packages))])

    def key_of_export(self, state: ModelState, form: Form) -> str:
        return digest_of([self.key(), self.key_of_trace(state, form)])
