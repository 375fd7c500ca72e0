"""Which phase and module each event belongs to, and which event carries a cost."""

from collections.abc import Hashable

from dlprof_jupyter.analysis.events import (
    MODULE,
    NODE_PREFIX,
    OP,
    REGION_PREFIX,
    CallTree,
    Event,
    ModuleNode,
)

_MOST_LINKS = 200_000
_ABSORBING = ("backward", "data", "loss")


class Attribution:
    """Keeps what a later backward pass needs to know about the forward passes seen so far."""

    def __init__(self, roots: ModuleNode) -> None:
        self._roots = roots
        self._creators: dict[tuple[Hashable, int], ModuleNode | None] = {}

    def apply(self, tree: CallTree) -> set[Event]:
        """Fill in the events. Returns the outermost operators that extended the autograd graph.

        A phase stays None where nothing around the event proves one.
        """
        differentiable: set[Event] = set()
        last_linked: dict[Hashable, Event] = {}
        last_node: dict[Hashable, ModuleNode | None] = {}
        for event in tree.events:
            self._inherit(event)
            signature = event.signature
            is_outermost = event.top is None or signature.name.startswith(NODE_PREFIX)
            if signature.phase == "backward" and is_outermost:
                if event.link is not None:
                    event.module = self._creators.get(event.link)
                    ends = (last for last in last_linked.values() if last.link == event.link)
                    differentiable.update(last.top or last for last in ends)
                elif signature.name.endswith("AccumulateGrad"):
                    # It has no sequence number, and runs straight after the node that feeds it.
                    event.module = last_node.get(event.thread)
                last_node[event.thread] = event.module
            elif event.link is not None and signature.phase != "backward":
                # Every operator notes the next number; the last to note it is the one that used it.
                self._creators[event.link] = event.module
                before = last_linked.get(event.thread)
                if before is not None and before.link != event.link:
                    differentiable.add(before.top or before)
                last_linked[event.thread] = event
            if signature.cost is not None:
                _claim_cost(event, signature.cost.heavy)
        if len(self._creators) > _MOST_LINKS:
            self._creators = dict(list(self._creators.items())[-_MOST_LINKS // 2 :])
        return differentiable

    def _inherit(self, event: Event) -> None:
        signature, parent = event.signature, event.parent
        event.phase = signature.phase
        if parent is not None:
            if event.phase is None or (parent.phase in _ABSORBING and event.phase != "backward"):
                event.phase = parent.phase
            event.module = parent.module
            event.top = parent.top or (parent if parent.signature.kind == OP else None)
            event.inside_cost = parent.inside_cost
        if event.module and event.module.compiled:
            return
        if signature.kind == MODULE:
            event.module = signature.module
        elif signature.phase == "forward":
            number = signature.name.removeprefix(REGION_PREFIX).lstrip(": ").partition("/")[0]
            name = f"<compiled {number}>" if number else "<compiled>"
            event.module = (event.module or self._roots).child(name, "compiled", compiled=True)


def merge_repeats(tree: CallTree) -> None:
    """Count an operator that only calls another overload of itself once, as torch.profiler does."""
    for event in reversed(tree.events):
        parent, signature = event.parent, event.signature
        only_child = parent is not None and parent.children == 1 and signature.kind == OP
        if parent and only_child and parent.signature.name == signature.name:
            event.counted = False
            parent.owns_cost |= event.owns_cost


def _claim_cost(event: Event, heavy: bool) -> None:
    """Count work once: at the innermost heavy operator, or else at the outermost light one."""
    event.owns_cost = heavy or not event.inside_cost
    if heavy and event.inside_cost:
        ancestor = event.parent
        while ancestor is not None:
            ancestor.owns_cost = False
            ancestor = ancestor.parent
    event.inside_cost = True
