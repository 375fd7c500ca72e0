"""Which pass a library call serves: forward, or the gradient of the data or of the weights."""

from bisect import bisect_left
from itertools import pairwise, takewhile

from dlprof_jupyter.analysis.events import CallTree, Event
from dlprof_jupyter.analysis.library_calls import LibraryCall

_WEIGHTS, _DATA = "backward_weights", "backward_data"


def direction_of(call: LibraryCall, op: Event | None, tree: CallTree) -> str:
    """Most oneDNN calls state it. For a product it follows from the operator's place."""
    if call.propagation != "undef" or call.kind == "reorder" or op is None:
        return call.direction
    if op.phase in ("forward", "loss"):
        return "forward"
    if op.phase != "backward":
        return "undef"
    node = op.parent
    if node and node.signature.name.startswith(("AddmmBackward", "MmBackward")):
        return _gradient(op, node, tree.threads[op.thread]) or "backward"
    return "backward"


def _gradient(product: Event, node: Event, events: list[Event]) -> str | None:
    """For y = x @ W, autograd transposes one operand just before each product: the first for W's
    gradient, and the second for x's. MKL's own flags do not tell, as an operand may be copied.
    """
    first, last = (
        bisect_left(events, time, key=lambda event: event.start) for time in (node.start, node.end)
    )
    inside = [
        event
        for event in events[first:last]
        if event.parent is node and event.signature.name in ("aten::t", "aten::mm")
    ]
    if product not in inside[1:]:
        return None
    place = inside.index(product)
    turned, operands = inside[place - 1].signature.shapes, product.signature.shapes
    if not (turned and operands and len(operands) > 1):
        return None
    matches = [list(operand) == list(turned[0])[::-1] for operand in operands[:2]]
    if not all(matches):
        return _WEIGHTS if matches[0] else _DATA if matches[1] else None
    # All three sizes are equal. Autograd goes by its arguments' names: mat1, mat2, self.
    products = [event for event in inside if event.signature.name == "aten::mm"]
    if len(products) == 2:
        weights_first = node.signature.name.startswith("Mm")
        return _WEIGHTS if (product is products[0]) == weights_first else _DATA
    trains = _trains_a_linear_layer(node, events[:first])
    if trains is None:
        return None
    # A linear layer stores its weight transposed, so that gradient is turned back afterwards.
    return _WEIGHTS if trains and product is not inside[-1] else _DATA


def _trains_a_linear_layer(node: Event, earlier: list[Event]) -> bool | None:
    """None unless `node` belongs to a linear layer."""
    after = None
    for place in reversed(range(len(earlier))):
        if earlier[place].link == node.link and earlier[place].phase != "backward":
            after = place
            break
    if after is None:
        # Its forward pass was not recorded with it. Nearly all such nodes are those of layers.
        return True
    layer = earlier[after].parent
    while layer is not None and layer.signature.name != "aten::linear":
        layer = layer.parent
    if layer is None:
        return None
    before = takewhile(lambda event: event is not layer, reversed(earlier[: after + 1]))
    numbered = [event for event in before if event.link is not None][::-1]
    # Transposing the weight takes one of autograd's numbers only if the weight is trained.
    return any(
        one.signature.name == "aten::t" and one.link != following.link
        for one, following in pairwise(numbered)
    )
