"""What each engine provides."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from dlprof_jupyter.optimization.engines.program import Interface, Precision
from dlprof_jupyter.torch_compat.onednn import only_converts_bf16, takes_bf16

Shapes = Sequence[Sequence[int]]


class Session:
    """A loaded program. Several threads may run it at once. All tensors are contiguous."""

    def bound(self, inputs: list[Tensor], outputs: list[Tensor]) -> Callable[[], object]:
        """Each call of the result fills `outputs` from what `inputs` hold then."""
        raise NotImplementedError


class Loading(NamedTuple):
    folder: Path
    interface: Interface
    precision: Precision
    threads: int
    shapes: Shapes | None = None
    """Of the inputs, if no others will come."""
    is_static: bool = False


class Engine:
    name: ClassVar[str]
    title: ClassVar[str]
    needs: ClassVar[tuple[str, ...]] = ()
    """The packages that exporting for it takes."""
    quantiser: ClassVar[str] = "torch"
    reads_onnx: ClassVar[bool] = True
    writes_in_place: ClassVar[bool] = False
    """Whether an output may be bound to an input's memory, and nothing is then copied."""
    gains_by_fixed_shapes: ClassVar[bool] = True

    def obstacle(self, precision: Precision) -> str | None:
        """Why it cannot be used on this machine."""
        if precision is Precision.BF16 and (not takes_bf16() or only_converts_bf16()):
            return "this processor cannot multiply in bf16"
        return None

    def load(self, loading: Loading) -> Session:
        raise NotImplementedError

    def quantise(
        self,
        source: Path,
        target: Path,
        precision: Precision,
        in_float: Collection[str],
        batches: list[dict[str, Tensor]],
    ) -> None:
        """From one folder to another. `in_float` are the paths of layers to leave as they are."""
        raise NotImplementedError

    def is_calibrated(self, precision: Precision, has_convolutions: bool) -> bool:
        return False

    def operator_times(
        self, loading: Loading, inputs: list[Tensor], outputs: list[Tensor]
    ) -> dict[str, float]:
        """By the engine's own profiler, for each kind of operator, in any unit."""
        return {}


def has_wide_sums() -> bool:
    """Whether sums of 8-bit products cannot overflow, as they can on x86 without VNNI."""
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx512_vnni") or has.get("avx_vnni") or not has.get("avx2"))


def layer_of(weight: str) -> str:
    """The path of the layer that an export's weight belongs to."""
    return weight.removeprefix("model.").removesuffix(".T").rpartition(".")[0]
