"""OpenVINO, with NNCF as its quantiser."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dlprof_jupyter.optimization.engines.engine import (
    Engine,
    Loading,
    Session,
    has_wide_sums,
    layer_of,
)
from dlprof_jupyter.optimization.engines.libraries import library
from dlprof_jupyter.optimization.engines.memory import array_over
from dlprof_jupyter.optimization.engines.program import FAULTS, ONNX_FILE, Precision

_OWN_FILE = "model.xml"
_TYPES = {
    torch.float32: "<f4",
    torch.float64: "<f8",
    torch.float16: "<f2",
    torch.bool: "|b1",
    torch.int64: "<i8",
    torch.int32: "<i4",
    torch.int16: "<i2",
    torch.int8: "|i1",
    torch.uint8: "|u1",
    torch.bfloat16: "<u2",
}


class OpenVino(Engine):
    name, title = "openvino", "OpenVINO"
    needs = ("openvino", "onnxscript")
    quantiser = "nncf"

    def load(self, loading: Loading) -> Session:
        return _Session(loading)

    def is_calibrated(self, precision: Precision, has_convolutions: bool) -> bool:
        return precision is Precision.INT8

    def quantise(
        self,
        source: Path,
        target: Path,
        precision: Precision,
        in_float: Collection[str],
        batches: list[dict[str, Tensor]],
    ) -> None:
        nncf, model = library("nncf"), _read(source)
        operators = model.get_ordered_ops()
        # Embeddings are only looked up, so quantising them would gain nothing.
        left = nncf.IgnoredScope(names=_readers(operators, in_float), validate=False)
        if precision is Precision.INT8:
            data = nncf.Dataset([{name: one.numpy() for name, one in b.items()} for b in batches])
            attends = any(one.get_type_name() == "Softmax" for one in operators)
            kind = nncf.ModelType.TRANSFORMER if attends else None
            # By default it guards only the first layer against sums that saturate.
            fix = nncf.OverflowFix.DISABLE if has_wide_sums() else nncf.OverflowFix.ENABLE
            made = nncf.quantize(
                model,
                data,
                subset_size=len(batches),
                model_type=kind,
                ignored_scope=left,
                advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
            )
        elif precision is Precision.INT4:
            made = nncf.compress_weights(
                model,
                mode=nncf.CompressWeightsMode.INT4_ASYM,
                group_size=32,
                ignored_scope=left,
                advanced_parameters=nncf.AdvancedCompressionParameters(
                    group_size_fallback_mode=nncf.GroupSizeFallbackMode.IGNORE
                ),
            )
        else:
            made = nncf.compress_weights(model, ignored_scope=left)
        library("openvino").save_model(made, target / _OWN_FILE, compress_to_fp16=False)

    def operator_times(
        self, loading: Loading, inputs: list[Tensor], outputs: list[Tensor]
    ) -> dict[str, float]:
        request = _Session(loading, PERF_COUNT=True).request(inputs, outputs)
        # Its figures are means over all runs, and the first fills caches.
        totals = [Counter[str](), Counter[str]()]
        for runs, total in enumerate(totals, 1):
            request.infer()
            for one in request.profiling_info:
                total[one.node_type] += runs * one.real_time.total_seconds()
        return dict(totals[1] - totals[0])


class _Session(Session):
    def __init__(self, loading: Loading, **options: Any) -> None:
        interface, model = loading.interface, _read(loading.folder)
        if loading.shapes:
            model.reshape(dict(zip(interface.inputs, map(list, loading.shapes), strict=True)))
        in_bf16 = loading.precision is Precision.BF16 or interface.narrow_type == "bfloat16"
        options |= {
            # Left to itself, it takes bf16 wherever the processor has it.
            "INFERENCE_PRECISION_HINT": "bf16" if in_bf16 and _has_bf16() else "f32",
            "INFERENCE_NUM_THREADS": loading.threads,
            "NUM_STREAMS": 1,
            # It would also pin the caller's thread, and cut down to one thread for each core.
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
        }
        self._compiled = _core().compile_model(model, "CPU", options)
        self._has_one_thread = self._compiled.get_property("INFERENCE_NUM_THREADS") == 1
        self._inputs = [self._compiled.input(name) for name in interface.inputs]
        self._outputs = [self._compiled.output(name) for name in (*interface.outputs, FAULTS)]
        openvino = library("openvino")
        self._tensor, self._bf16 = openvino.Tensor, openvino.Type.bf16
        # The subclass in Python would sort out inputs and wrap outputs, of which there are none.
        self._infer = library("openvino._pyopenvino").InferRequest.infer

    def bound(self, inputs: list[Tensor], outputs: list[Tensor]) -> Callable[[], object]:
        request = self.request(inputs, outputs)
        if self._has_one_thread:
            # There `infer` swallows an error and keeps the failed task, which crashes a later call.
            return lambda: (request.start_async(), request.wait())
        return partial(self._infer, request, {}, True, False)

    def request(self, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
        request = self._compiled.create_infer_request()
        ports = zip((*self._inputs, *self._outputs), (*inputs, *outputs), strict=True)
        for port, one in ports:
            request.set_tensor(port, self._shared(one))
        return request

    def _shared(self, tensor: Tensor) -> Any:
        array = array_over(tensor, tensor.shape, _TYPES[tensor.dtype])
        if tensor.dtype is torch.bfloat16:
            return self._tensor(array, list(tensor.shape), self._bf16)
        return self._tensor(array, True)


def _has_bf16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@cache
def _core() -> Any:
    return library("openvino").Core()


def _read(folder: Path) -> Any:
    file = folder / _OWN_FILE
    return _core().read_model(file if file.exists() else folder / ONNX_FILE)


def _readers(operators: list[Any], layers: Collection[str]) -> list[str]:
    """The operators that use these layers' weights, and those that look rows up in any."""
    return [
        user.get_friendly_name()
        for one in operators
        if one.get_type_name() == "Constant"
        for user in (port.get_node() for port in one.output(0).get_target_inputs())
        if layer_of(one.get_friendly_name()) in layers or user.get_type_name() == "Gather"
    ]
