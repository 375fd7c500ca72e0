"""Which operator made each tensor that another one read.

The profiler gives the identity of every input, and of no output. A tensor that appears for the
first time was therefore made by an earlier operator whose output, of that shape and type, has not
appeared yet. Where that leaves a choice, no link is drawn, unless every choice lies within one
unbroken run of element-wise operators, which fuses the same way whichever it was.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dlprof_jupyter.analysis.traffic import TensorSpec
from dlprof_jupyter.projection.replay.calls import Call, OutputSpec

_Kind = tuple[tuple[int, ...], str]


@dataclass(eq=False)
class ForwardCall:
    """One run of an outermost operator in the forward pass."""

    call: Call
    outputs: list[OutputSpec]
    is_elementwise: bool
    site: Any = None
    is_opaque: bool = False
    """Its outputs are not known."""
    sources: "dict[int, ForwardCall]" = field(default_factory=dict)
    """The producer of each tensor that has a certain one, by its place among the tensors."""
    readers: "list[ForwardCall]" = field(default_factory=list)
    has_unknown_readers: bool = False

    @property
    def in_place(self) -> bool:
        return self.call.name.endswith("_")

    @property
    def is_view(self) -> bool:
        may_write = self.in_place or self.is_opaque
        return not may_write and all(one.shares is not None for one in self.outputs)


@dataclass(eq=False)
class _Value:
    """The content of a tensor. Views share it."""

    maker: ForwardCall | None
    run: int | None = None
    """Which run of element-wise operators made it."""
    is_certain: bool = True


def link(uses: Iterable[tuple[ForwardCall, list[Any], list[int]]]) -> list[ForwardCall]:
    """Takes each node with the identities of its inputs and of those read inside it, in order.

    Returns the nodes that do any work.
    """
    linker = _Linker()
    for use in uses:
        linker.add(*use)
    for node, place, value, maker in linker.reads:
        if maker is not None and value.is_certain:
            node.sources[place] = maker
            if node not in maker.readers:
                maker.readers.append(node)
        elif maker is not None:
            maker.has_unknown_readers = True
    return linker.nodes


class _Linker:
    def __init__(self) -> None:
        self.nodes: list[ForwardCall] = []
        self.reads: list[tuple[ForwardCall, int, _Value, ForwardCall | None]] = []
        self._values: dict[int, _Value] = {}
        self._unseen: dict[_Kind, list[_Value]] = defaultdict(list)
        self._read_inside: dict[int, dict[_Kind, _Value]] = {}
        self._last_deduced: dict[_Kind, _Value] = {}
        self._run = 0

    def add(self, node: ForwardCall, inputs: list[Any], inner: list[int]) -> None:
        read = list(_tensor_arguments(node.call, inputs))
        self._identify({one: _kind(spec) for _, spec, one in read if one not in self._values})
        by_argument = {place: self._values[one] for place, _, one in read}
        if not node.is_view:
            self.nodes.append(node)
            self._run += not node.is_elementwise
            values = (self._values[one] for _, _, one in read)
            self.reads += [(node, n, value, value.maker) for n, value in enumerate(values)]
        if node.is_opaque:
            # The next new tensor may be its output, whatever the shape.
            for waiting in self._unseen.values():
                for one in waiting:
                    one.is_certain = False
        made = {}
        for output in node.outputs:
            shared = None if output.shares is None else by_argument.get(output.shares)
            value = shared or _Value(node, self._run if node.is_elementwise else None)
            if node.in_place:
                value.maker = node
            if not output.is_input:
                self._unseen[_kind(output.spec)].append(value)
                made[_kind(output.spec)] = value
        self._read_inside |= {one: made for one in inner if one not in self._values}

    def _identify(self, new: dict[int, _Kind]) -> None:
        for identity, kind in list(new.items()):
            value = self._read_inside.get(identity, {}).get(kind)
            if value is not None and value in self._unseen[kind]:
                self._unseen[kind].remove(value)
                self._values[identity] = value
                del new[identity]
        for kind, count in Counter(new.values()).items():
            waiting = self._unseen[kind]
            is_choice = len(waiting) > 1 and any(
                one.run is None or one.run != waiting[0].run for one in waiting
            )
            # Two new inputs and two makers link to this operator whichever way round they are.
            for one in waiting if is_choice and len(waiting) > count else ():
                one.is_certain = False
            if count > len(waiting) and kind in self._last_deduced:
                # One came from outside, and so may the tensor that was last taken for an output.
                self._last_deduced.pop(kind).is_certain = False
            taken = waiting[-count:]
            del waiting[-count:]
            for identity in (one for one, its_kind in new.items() if its_kind == kind):
                self._values[identity] = taken.pop(0) if taken else _Value(None)
                if self._values[identity].maker is not None:
                    self._last_deduced[kind] = self._values[identity]


def _kind(spec: TensorSpec) -> _Kind:
    return spec.shape, spec.dtype


def _tensor_arguments(call: Call, inputs: list[Any]) -> Iterator[tuple[int, TensorSpec, int]]:
    for place, (argument, identity) in enumerate(zip(call.arguments, inputs, strict=False)):
        specs = argument if isinstance(argument, tuple) else (argument,)
        identities = identity if isinstance(identity, list) else [identity]
        for spec, one in zip(specs, identities, strict=False):
            if isinstance(spec, TensorSpec) and spec.shape and isinstance(one, int):
                yield place, spec, one
