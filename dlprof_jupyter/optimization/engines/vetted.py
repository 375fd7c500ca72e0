"""The operators that engines are known to compute as torch does, whatever the values.

Others differ in corners that no sample would find: a loss that accepts a wrong label, a remainder
taken in floats, a sigmoid whose tail is cut off. A module with one is not exported whole.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from dlprof_jupyter.optimization.engines.calls import NeverExportable
from dlprof_jupyter.optimization.engines.graph_edits import is_call, is_tensor, value_of
from dlprof_jupyter.torch_compat.exporting import aten


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MOVES = _names(
    """alias clone contiguous copy detach detach_ lift_fresh_copy view _unsafe_view reshape view_as
    flatten unflatten squeeze unsqueeze expand expand_as broadcast_to permute transpose t mT
    numpy_T movedim slice select narrow split split_with_sizes chunk unbind getitem cat concat stack
    repeat tile flip roll tril triu unfold im2col pixel_shuffle pixel_unshuffle pad constant_pad_nd
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d slice_scatter
    select_scatter where masked_fill fill embedding gather index index_select
    empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full"""
)
CASTS = _names("_to_copy to type_as convert_element_type")
COUNTING = _names("add sub rsub mul neg abs sum cumsum")
"""Exact on integers too, while the results stay small."""
UNDEFINED_SOMEWHERE = _names("div reciprocal log log2 log10 log1p sqrt rsqrt pow")
_ON_ANY_TYPE = _names(
    """eq ne lt le gt ge logical_and logical_or logical_not logical_xor all any amax amin max min
    maximum minimum argmax argmin clamp clamp_min clamp_max _assert_async"""
)
_ON_FLAGS = _names("bitwise_and bitwise_or bitwise_not bitwise_xor")
_ON_FLOATS = _names(
    """linear addmm mm bmm baddbmm matmul einsum scaled_dot_product_attention
    convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d lstm gru
    layer_norm native_layer_norm group_norm native_group_norm instance_norm rms_norm batch_norm
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    relu relu6 leaky_relu prelu _prelu_kernel elu selu celu gelu silu mish glu hardtanh hardswish
    hardsigmoid sigmoid tanh softplus softmax _softmax log_softmax _log_softmax erf exp sin cos
    square mean var var_mean std linalg_vector_norm topk addcmul lerp sign floor ceil round dropout
    max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices avg_pool1d
    avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d
    upsample_nearest1d upsample_nearest2d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d"""
)
_WRITES_AT_INDICES = _names("index_put index_copy scatter")
# OpenVINO computes float64 in float32, and small integers do not wrap around in it.
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_COMPUTED_TYPES = (*_FLOATS, torch.int64, torch.int32, torch.bool)


def name_of(node: fx.Node) -> str:
    """Without namespace and overload. Empty for a node that calls nothing."""
    return node.target.__name__.partition(".")[0] if callable(node.target) else ""


def fed_by(graph: fx.Graph, inputs: Collection[str]) -> set[fx.Node]:
    """The nodes that depend on the values of these inputs, and not only on their sizes."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_fed = node.name in inputs or not found.isdisjoint(node.all_input_nodes)
        if is_fed and not name_of(node).startswith("sym_"):
            found.add(node)
    return found


def counts_from_the_start(graph: fx.Graph) -> bool:
    """Whether no result can depend on how far away the end of a free axis is."""
    for node in graph.nodes:
        name, args = name_of(node), list[Any](node.args)
        takes_a_size = any(isinstance(value_of(one), torch.SymInt) for one in node.all_input_nodes)
        if takes_a_size and name not in MOVES | {"arange", "zeros", "ones", "full"}:
            return False
        if name in ("flip", "roll") or (name in ("slice", "select") and _is_from_the_end(*args)):
            return False
    return True


def _is_from_the_end(source: fx.Node, axis: int = 0, *places: Any) -> bool:
    is_free = not isinstance(value_of(source).shape[axis], int)
    return is_free and any(isinstance(one, int) and one < 0 for one in places)


def check_operators(graph: fx.Graph, fed: set[fx.Node]) -> None:
    for node in (one for one in graph.nodes if one.op == "call_function"):
        name = name_of(node)
        if "rand" in name or name in ("bernoulli", "multinomial", "normal", "uniform"):
            raise NeverExportable("it draws random numbers")
        if node not in fed:
            continue
        tensors = [node, *(() if name in CASTS else node.all_input_nodes)]
        types = {value_of(one).dtype for one in tensors if is_tensor(one)}
        if unusual := types.difference(_COMPUTED_TYPES, [torch.uint8] * (name in MOVES)):
            raise NeverExportable(f"it computes in {min(map(str, unusual))}")
        if not _is_vetted(node, name, types, fed):
            raise NeverExportable(f"engines may compute its {name} otherwise than torch")


def _is_vetted(node: fx.Node, name: str, types: set[torch.dtype], fed: set[fx.Node]) -> bool:
    if name in MOVES | CASTS | COUNTING | _ON_ANY_TYPE:
        return True
    if name in _ON_FLAGS:
        return types == {torch.bool}
    if name in _WRITES_AT_INDICES:
        indices: list[fx.Node] = []
        fx.map_arg(node.args[1 if name == "index_put" else 2], indices.append)
        return fed.isdisjoint(indices)
    if node.kwargs.get("rounding_mode") or (name.startswith("log") and _follows_a_curve(node, 3)):
        return False
    is_float = any(one.is_floating_point for one in types)
    return is_float and name in _ON_FLOATS | UNDEFINED_SOMEWHERE


def _follows_a_curve(node: Any, steps: int) -> bool:
    """ONNX Runtime's sigmoid and tanh are only absolutely exact, which a logarithm would show."""
    if is_call(node, aten.sigmoid.default, aten.tanh.default):
        return True
    is_near = steps and (steps == 3 or name_of(node) in {*COUNTING, "clamp", "clamp_min"})
    return bool(is_near) and any(_follows_a_curve(one, steps - 1) for one in node.all_input_nodes)
