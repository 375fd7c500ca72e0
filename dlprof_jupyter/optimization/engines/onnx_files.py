"""In a worker: writes a traced call as an ONNX file that both engines run well."""

import math
from pathlib import Path
from typing import Any

import torch

from dlprof_jupyter.optimization.engines.libraries import library
from dlprof_jupyter.optimization.engines.program import FAULTS, ONNX_FILE
from dlprof_jupyter.optimization.engines.rewrites import ATTENTION
from dlprof_jupyter.optimization.engines.tracing import OPSET, Traced
from dlprof_jupyter.torch_compat.exporting import aten, not_traced_again

_HIDDEN = -1e30


def write_onnx(traced: Traced, folder: Path) -> None:
    program, interface = traced
    ir, passes = library("onnx_ir"), library("onnx_ir.passes.common")
    with not_traced_again(program):
        made = torch.onnx.export(
            program,
            input_names=interface.inputs,
            output_names=[*interface.outputs, FAULTS],
            opset_version=OPSET,
            custom_translation_table=_translations(),
            # Engines do that when they load it, in a small part of the time.
            optimize=False,
            verbose=False,
        )
    assert made is not None
    _store_weights_transposed(made.model.graph)
    _name_types(made.model.graph)
    passes.RemoveUnusedNodesPass()(made.model)
    # These hold the paths and lines of the user's code.
    passes.ClearMetadataAndDocStringPass()(made.model)
    ir.save(made.model, folder / ONNX_FILE, external_data=f"{ONNX_FILE}.data")


def _store_weights_transposed(graph: Any) -> None:
    """Quantisers take only the products that read their weights directly."""
    ir = library("onnx_ir")
    for node in [one for one in graph if one.op_type == "Transpose"]:
        (weight,), (turned,) = node.inputs, node.outputs
        if weight.is_initializer() and node.attributes.get_ints("perm") in ([1, 0], (1, 0)):
            if (name := f"{weight.name}.T") not in graph.initializers:
                values = ir.tensor(weight.const_value.numpy().T, name=name)
                graph.register_initializer(ir.val(name, const_value=values))
            turned.replace_all_uses_with(graph.initializers[name], replace_graph_outputs=True)


def _name_types(graph: Any) -> None:
    """A constant that is cast like an activation is none to ONNX Runtime.

    A convolution without a bias gets its zeros that way, and would merge with nothing.
    """
    ir = library("onnx_ir")
    for node in graph:
        if node.op_type == "CastLike" and (dtype := node.inputs[1].dtype) is not None:
            node.op_type = "Cast"
            node.resize_inputs(1)
            node.attributes["to"] = ir.AttrInt64("to", dtype.value)


def _translations() -> dict[Any, Any]:
    """torch's own cover every case, in ways too roundabout for engines to recognise."""
    op = getattr(library("onnxscript"), f"opset{OPSET}")
    usual = library("onnxscript.function_libs.torch_lib.ops")
    masks: dict[Any, Any] = {}

    def number(value: float, like: Any) -> Any:
        return op.Cast(op.Constant(value_float=value), to=like.dtype)

    def linear(input: Any, weight: Any, bias: Any = None) -> Any:
        if len(weight.shape) != 2:
            return usual.nn.aten_linear(input, weight, bias)
        product = op.MatMul(input, op.Transpose(weight, perm=[1, 0]))
        return product if bias is None else op.Add(product, bias)

    def addmm(self: Any, mat1: Any, mat2: Any, beta: float = 1.0, alpha: float = 1.0) -> Any:
        if (beta, alpha) != (1, 1):
            return usual.core.aten_addmm(self, mat1, mat2, beta, alpha)
        return op.Add(op.MatMul(mat1, mat2), self)

    def attention(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        *outer, rows, columns = range(len(query.shape))
        if is_causal or enable_gqa or not isinstance(query.shape[-1], int):
            given = (attn_mask, dropout_p, is_causal, scale, enable_gqa)
            return usual.nn.aten_scaled_dot_product_attention(query, key, value, *given)
        factor = number(1 / math.sqrt(query.shape[-1]) if scale is None else scale, query)
        scores = op.MatMul(op.Mul(query, factor), op.Transpose(key, perm=[*outer, columns, rows]))
        if attn_mask is not None:
            if attn_mask.dtype.name == "BOOL" and attn_mask not in masks:
                masks[attn_mask] = op.Where(attn_mask, number(0.0, query), number(_HIDDEN, query))
            scores = op.Add(scores, masks.get(attn_mask, attn_mask))
        return op.MatMul(op.Softmax(scores, axis=-1), value)

    return {ATTENTION: attention, aten.linear.default: linear, aten.addmm.default: addmm}
