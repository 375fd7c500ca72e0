"""The bytes that a call reads and writes, from its real strides and outputs."""

import math

from dlprof_jupyter.projection.replay.calls import ITEM_BYTES, Call, TensorSpec


def bytes_moved(call: Call, outputs: tuple[TensorSpec, ...]) -> float:
    """Each input read once, and each output written once."""
    return sum(bytes_read(call, outputs)) + bytes_written(call, outputs)


def bytes_written(call: Call, outputs: tuple[TensorSpec, ...]) -> int:
    if "empty" in call.name:
        return 0
    tensors = list(call.tensors())
    lists = [one for one in call.arguments if isinstance(one, tuple)]
    if lists and call.name.startswith(("_foreach_", "_fused_")) and call.name.endswith("_"):
        # A fused optimizer's second list holds the gradients, which it only reads.
        written = [lists[0], *lists[2:]] if call.name.startswith("_fused_") else lists[:1]
        return sum(spec.bytes for each in written for spec in each if isinstance(spec, TensorSpec))
    if call.name.endswith("_") and tensors:
        return min(spec.bytes for spec in tensors if spec is tensors[0] or spec.sparse_rows)
    return sum(spec.bytes for spec in outputs)


def bytes_read(call: Call, outputs: tuple[TensorSpec, ...]) -> list[int]:
    """For each tensor argument."""
    tensors, name = list(call.tensors()), call.name
    sizes = [spec.bytes for spec in tensors]
    is_view = (
        not outputs and not name.endswith("_") and not call.overload.endswith(("out", "grad_input"))
    )
    if is_view or name.endswith("_like") or name.startswith(("new_", "resize", "as_strided")):
        return [0] * len(sizes)
    if name in ("copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_"):
        sizes[0] = 0
    elif name.endswith("_") and any(spec.sparse_rows for spec in tensors):
        sizes[0] = bytes_written(call, outputs)
    elif ("embedding" in name and "backward" not in name) or name == "index_select":
        # A lookup reads only the rows that it is asked for.
        row = math.prod(tensors[0].shape[1:]) * ITEM_BYTES[tensors[0].dtype]
        rows = tensors[1].reuse.distinct if tensors[1].reuse else math.prod(tensors[1].shape)
        sizes[0] = min(sizes[0], outputs[0].bytes if name == "index_select" else rows * row)
    elif name.startswith("nll_loss") or name in ("gather", "index"):
        largest = sizes.index(max(sizes))
        sizes[largest] = min(sizes[largest], sum(spec.bytes for spec in outputs[:1]))
    return sizes
