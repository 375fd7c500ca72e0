"""In a worker: writes a second graph for a decoding step, which fills its cache in place.

The usual export joins each cached tensor and its new rows, and so copies the whole cache for every
token. Here the cache comes with room to spare, and products leave that room out.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from dlprof_jupyter.optimization.engines.libraries import library
from dlprof_jupyter.optimization.engines.program import FILLED, ONNX_FILE, PLACES, STATIC_FILE

_ROWS = 2
_LAST_TWO_SWAPPED = [0, 1, 3, 2]


def write_static_graph(folder: Path, cached: Collection[int]) -> list[tuple[int, int]]:
    """For each tensor that now grows in place, its place among the inputs and the outputs.

    `cached` are the places of the inputs that may. The graph shares the other's file of weights.
    """
    if not cached:
        return []
    ir = library("onnx_ir")
    model = ir.load(folder / ONNX_FILE)
    graph = model.graph
    joins = {place: join for place in cached if (join := _join_of(graph.inputs[place]))}
    # One table of places serves them all.
    sizes = {
        (str(one.inputs[0].shape[:3]), str(one.outputs[0].shape[:3])) for one in joins.values()
    }
    if len(sizes) != 1:
        return []
    growing = [(place, graph.outputs.index(join.outputs[0])) for place, join in joins.items()]
    editor = _Editor(graph, graph.inputs[growing[0][0]])
    for join in joins.values():
        editor.fill_in_place(join)
    graph.sort()
    ir.save(model, folder / STATIC_FILE)
    return growing


def _join_of(cached: Any) -> Any:
    """The node that appends to it, if nothing but attention and the caller sees the result."""
    others = [node for node in cached.consumers() if not _asks_one_size(node)]
    if len(others) != 1 or len(cached.shape or ()) != 4 or (join := others[0]).op_type != "Concat":
        return None
    (joined,), is_first = join.outputs, [one is cached for one in join.inputs] == [True, False]
    if not is_first or join.attributes.get_int("axis") % 4 != _ROWS or joined.shape is None:
        return None
    is_returned_once = list(joined.graph.outputs).count(joined) == 1
    attends = all(_scores_of(node) or _multiplies(node, joined) for node in joined.consumers())
    return join if is_returned_once and attends else None


def _asks_one_size(node: Any) -> bool:
    start, end = (node.attributes.get_int(name) for name in ("start", "end"))
    return node.op_type == "Shape" and start in range(4) and end == start + 1


def _multiplies(node: Any, value: Any) -> bool:
    return node.op_type == "MatMul" and [one is value for one in node.inputs] == [False, True]


def _scores_of(node: Any) -> list[Any]:
    """The products of queries with these keys, if the node transposes them for that alone."""
    if node.op_type != "Transpose" or [*node.attributes.get_ints("perm", ())] != _LAST_TWO_SWAPPED:
        return []
    products = list((turned := node.outputs[0]).consumers())
    is_alone = not turned.is_graph_output() and all(_multiplies(one, turned) for one in products)
    return products if is_alone else []


class _Editor:
    def __init__(self, graph: Any, cached: Any) -> None:
        self._ir, self._graph, self._made = (ir := library("onnx_ir")), graph, 0
        self._filled = ir.val(FILLED, ir.DataType.INT64, [1])
        self._places = ir.val(PLACES, ir.DataType.INT64, [None, None, None, 3])
        graph.inputs.extend([self._filled, self._places])
        self._zero, self._last = (self._add("Constant", value_ints=[one]) for one in (0, -1))
        self._total = self._add("Add", self._filled, self._rows_of(self._places))
        spare = self._add("Sub", capacity := self._rows_of(cached), self._total)
        self._asks_capacity, self._pads = (
            capacity.producer(),
            self._add("Concat", self._zero, spare, axis=0),
        )

    def fill_in_place(self, join: Any) -> None:
        (cached, new), (joined,) = join.inputs, join.outputs
        for node in cached.consumers():
            if node.attributes.get_int("start") == _ROWS and node is not self._asks_capacity:
                node.outputs[0].replace_all_uses_with(self._filled)
        # It copies nothing when its output is bound to its input's memory.
        join.op_type = "ScatterND"
        join.attributes.clear()
        join.resize_inputs(3)
        join.replace_input_with(1, self._places)
        join.replace_input_with(2, new)
        joined.shape = cached.shape = self._ir.Shape([*cached.shape[:2], "room", cached.shape[3]])
        for node in joined.consumers():
            if node.op_type == "MatMul":
                padded = self._add("Pad", node.inputs[0], self._pads, None, self._last)
                node.replace_input_with(0, padded)
            else:
                node.outputs[0].shape = None
                for product in _scores_of(node):
                    scores = self._add("MatMul", *product.inputs)
                    cut = self._add("Slice", scores, self._zero, self._total, self._last)
                    product.outputs[0].replace_all_uses_with(cut, replace_graph_outputs=True)
                    self._graph.remove(product, safe=True)

    def _rows_of(self, value: Any) -> Any:
        return self._add("Shape", value, start=_ROWS, end=_ROWS + 1)

    def _add(self, operator: str, *inputs: Any, **attributes: Any) -> Any:
        self._made += 1
        node = self._ir.node(operator, inputs, attributes, name=f"static_{self._made}")
        node.outputs[0].name = f"static_value_{self._made}"
        self._graph.append(node)
        return node.outputs[0]
