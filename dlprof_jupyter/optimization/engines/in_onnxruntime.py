"""ONNX Runtime."""

import json
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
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
from dlprof_jupyter.optimization.engines.program import (
    FAULTS,
    FILLED,
    ONNX_FILE,
    PLACES,
    STATIC_FILE,
    Precision,
)
from dlprof_jupyter.torch_compat.write_watch import address_of
from dlprof_jupyter.trials.scratch import scratch_folder

_ONLY_FATAL_ERRORS, _PRODUCTS_IN_INT8 = 4, 4
# TensorProto.DataType.
_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.bfloat16: 16,
}


class OnnxRuntime(Engine):
    name, title = "onnxruntime", "ONNX Runtime"
    needs = ("onnxruntime", "onnxscript")
    quantiser = "onnx"
    writes_in_place = True

    def load(self, loading: Loading) -> Session:
        return _Session(loading)

    def is_calibrated(self, precision: Precision, has_convolutions: bool) -> bool:
        """Its dynamic int8 convolution is slower than the float one."""
        return precision is Precision.INT8 and has_convolutions

    def quantise(
        self,
        source: Path,
        target: Path,
        precision: Precision,
        in_float: Collection[str],
        batches: list[dict[str, Tensor]],
    ) -> None:
        tools = library("onnxruntime.quantization")
        model = library("onnx").load(source / ONNX_FILE)
        weights = {one.name for one in model.graph.initializer if layer_of(one.name) in in_float}
        left = [node.name for node in model.graph.node if weights.intersection(node.input)]
        options = {"per_channel": True, "nodes_to_exclude": left, "use_external_data_format": True}
        options["reduce_range"] = not has_wide_sums()
        if batches:
            tools.quantize_static(
                _with_norms_folded(source),
                target / ONNX_FILE,
                _Batches(batches),
                **options,
                activation_type=tools.QuantType.QUInt8,
                op_types_to_quantize=["Conv", "MatMul", "Add", "Relu", "Clip", "MaxPool"],
            )
        elif precision is Precision.INT8:
            tools.quantize_dynamic(model, target / ONNX_FILE, ["MatMul"], **options)
        else:
            blocks = library("onnxruntime.quantization.matmul_nbits_quantizer")
            is_int4 = precision is Precision.INT4
            method = blocks.DefaultWeightOnlyQuantConfig(
                block_size=32 if is_int4 else 64,
                is_symmetric=not is_int4,
                accuracy_level=_PRODUCTS_IN_INT8,
                bits=4 if is_int4 else 8,
            )
            quantiser = blocks.MatMulNBitsQuantizer(
                model, nodes_to_exclude=left, algo_config=method
            )
            quantiser.process()
            quantiser.model.save_model_to_file(str(target / ONNX_FILE), True)

    def operator_times(
        self, loading: Loading, inputs: list[Tensor], outputs: list[Tensor]
    ) -> dict[str, float]:
        with scratch_folder() as folder:
            profiled = _Session(loading, folder / "profile")
            for _ in range(2):
                profiled.bound(inputs, outputs)()
            events = json.loads(Path(profiled.session.end_profiling()).read_bytes())
        second = max(one["ts"] for one in events if one["name"] == "model_run")
        times = Counter[str]()
        for one in events:
            if (
                one["cat"] == "Node"
                and one["name"].endswith("_kernel_time")
                and one["ts"] >= second
            ):
                times[one["args"]["op_name"]] += one["dur"]
        return dict(times)


def _with_norms_folded(source: Path) -> Any:
    """A batch norm that is left between quantised convolutions would run in float."""
    runtime = library("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = _ONLY_FATAL_ERRORS
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "w")
    with scratch_folder() as folder:
        options.optimized_model_filepath = str(folder / ONNX_FILE)
        runtime.InferenceSession(str(source / ONNX_FILE), options, ["CPUExecutionProvider"])
        return library("onnx").load(folder / ONNX_FILE)


class _Session(Session):
    def __init__(self, loading: Loading, profile: Path | None = None) -> None:
        runtime = library("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = loading.threads
        options.log_severity_level = _ONLY_FATAL_ERRORS
        # Its threads spin between operators, but not between calls, when torch needs the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        for symbol, size in _fixed_symbols(loading).items():
            options.add_free_dimension_override_by_name(symbol, size)
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        file = str(loading.folder / (STATIC_FILE if loading.is_static else ONNX_FILE))
        self.session = runtime.InferenceSession(file, options, ["CPUExecutionProvider"])
        self._inputs = loading.interface.inputs + [FILLED, PLACES] * loading.is_static
        self._outputs = [*loading.interface.outputs, FAULTS]
        self._cpu = runtime.OrtDevice.make("cpu", 0)._get_c_device()  # noqa: SLF001

    def bound(self, inputs: list[Tensor], outputs: list[Tensor]) -> Callable[[], object]:
        # Its Python wrappers would take several times as long for each tensor.
        binding, cpu = self.session.io_binding()._iobinding, self._cpu  # noqa: SLF001
        for name, one in zip(self._inputs, inputs, strict=True):
            binding.bind_input(name, cpu, _TYPES[one.dtype], one.shape, address_of(one))
        for name, one in zip(self._outputs, outputs, strict=True):
            binding.bind_output(name, cpu, _TYPES[one.dtype], one.shape, address_of(one))
        return partial(self.session._sess.run_with_iobinding, binding, None)  # noqa: SLF001


def _fixed_symbols(loading: Loading) -> dict[str, int]:
    """Knowing them, it folds the arithmetic on shapes and merges each bias into its product."""
    interface = loading.interface
    given = (loading.shapes or ())[: len(interface.inputs) - len(interface.counters)]
    sizes = [size for shape in given for size in shape]
    free = {name: sizes[at] for name, at in interface.sizes.symbols.items() if at < len(sizes)}
    # A size that the model's code fixes is exported as a symbol whose name is its value.
    return free | {rule: int(rule) for rule in interface.sizes.inputs if rule.isdigit()}


class _Batches:
    def __init__(self, batches: list[dict[str, Tensor]]) -> None:
        self._left = iter(batches)

    def get_next(self) -> dict[str, Any] | None:
        batch = next(self._left, None)
        return batch and {name: one.numpy() for name, one in batch.items()}
