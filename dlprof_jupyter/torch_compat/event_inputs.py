"""The shapes and strides of a profiler event's inputs, lists of tensors among them."""

from typing import Any

import torch

_C: Any = torch._C


class FromEvents:
    shapes = staticmethod(lambda raw: raw.structured_input_shapes())
    strides = staticmethod(lambda raw: raw.structured_input_strides())


class FromTree:
    """An older torch's events have no strides, and nothing for a list. Its slower tree has both."""

    def __init__(self, result: Any) -> None:
        self._nodes: dict[int, Any] = {}
        waiting = result.experimental_event_tree()
        while waiting:
            node = waiting.pop()
            waiting += node.children
            if node.tag == _C._profiler._EventType.TorchOp:
                self._nodes[node.correlation_id] = node

    def shapes(self, raw: Any) -> list[Any]:
        return self._of(raw, "sizes") if "TensorList" in raw.dtypes() else list(raw.shapes())

    def strides(self, raw: Any) -> list[Any]:
        return self._of(raw, "strides")

    def _of(self, raw: Any, field: str) -> list[Any]:
        node = self._nodes.get(raw.correlation_id())
        return [
            [getattr(tensor, field) for tensor in value]
            if dtype == "TensorList"
            else getattr(value, field, [])
            for value, dtype in zip(
                node.typed[1].inputs if node else (), raw.dtypes(), strict=False
            )
        ]


Inputs = FromEvents | FromTree


def inputs_in(result: Any) -> Inputs:
    has_them = hasattr(_C._autograd._KinetoEvent, "structured_input_strides")
    return FromEvents() if has_them else FromTree(result)
