"""A call of a model, inside which layers may hand each other tensors in a special state.

Such a tensor turns into an ordinary one as soon as any other code touches it, and outside a region
none is made. So a layer that is called by itself gives what it always gave.
"""

import threading
import weakref
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dlprof_jupyter.optimization.changes import Call, Changes, Depth, Handler
from dlprof_jupyter.optimization.layers.raw_access import RawAccess
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.torch_compat.call_context import (
    before_torchscript,
    function_modes,
    hidden_from_compiler,
    is_inside_autograd_function,
    without_subclasses_or_modes,
)
from dlprof_jupyter.torch_compat.trees import tree_leaves

# These leave their fast path if they find any mode, even an idle one.
_MIND_MODES = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.is_inside = False
        self.deferred: list[weakref.ref[Deferred]] = []


_thread = _ThisThread()


def is_inside() -> bool:
    return _thread.is_inside


class Special(Tensor):
    """Never made directly: a tensor takes on a subclass of this, and later gives it up."""

    def make_ordinary(self) -> None:
        raise NotImplementedError


class Region(Handler):
    depth = Depth.REGION

    @cached_property
    def _raw_access(self) -> RawAccess:
        return RawAccess(self.module)

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.is_inside:
            if isinstance(self.module, _MIND_MODES):
                settle()
            return proceed(*args, **kwargs)
        if self._raw_access.is_possible():
            # The modules that it holds may still be regions of their own.
            return proceed(*args, **kwargs)
        _cover_torchscript()
        _thread.is_inside = True
        try:
            outputs = proceed(*args, **kwargs)
        finally:
            _thread.is_inside = False
            settle()
        make_ordinary(outputs)
        return outputs


def make_ordinary(values: Any) -> None:
    for leaf in tree_leaves(values):
        if isinstance(leaf, Special):
            leaf.make_ordinary()


@cache
def _cover_torchscript() -> None:
    def prepare(values: Any) -> None:
        settle()
        make_ordinary(values)

    before_torchscript(prepare)


def add_regions(subject: Subject, paths: Iterable[str], remedy: str, changes: Changes) -> None:
    """Around every module that holds one of these, as the user may call any of them."""
    holders = {path[:end] for path in paths for end, c in enumerate(path) if c == "." or not end}
    for path in holders.union(subject.paths_of(lambda module: isinstance(module, _MIND_MODES))):
        changes.handle(subject.module(path), Region, remedy)


class Computation(Protocol):
    def compute(self) -> Tensor: ...


class Deferred(Special):
    """A layer's output that is not computed yet, in the hope that the next layer can be merged.

    While one is alive, any operator at all on this thread computes it first, so nothing can
    overwrite what it is computed from.
    """

    work: Computation
    """Needs no gradient."""

    @staticmethod
    def is_possible() -> bool:
        # A Function would note the shape of its output without asking.
        if not _thread.is_inside or is_inside_autograd_function():
            return False
        # Someone else's mode might end while ours lies on top of it.
        return all(mode is _BEFORE_ANY_OPERATOR for mode in function_modes())

    @staticmethod
    def of(work: Computation) -> Any:
        made: Any = torch.empty(0, dtype=torch.float32)
        made.__class__, made.work = Deferred, work
        # With no callback, in which Python would swallow an interrupt.
        _thread.deferred.append(weakref.ref(made))
        if not function_modes():
            _BEFORE_ANY_OPERATOR.__enter__()
        return made

    @hidden_from_compiler
    def make_ordinary(self) -> None:
        with (
            without_subclasses_or_modes(),
            torch.autocast("cpu", enabled=False),
            torch.inference_mode(self.is_inference()),
            torch.no_grad(),
        ):
            self.become(self.work.compute())

    def become(self, result: Tensor) -> None:
        del self.work
        self.data = result
        self.__class__ = type(result)  # type: ignore[assignment]

    @classmethod
    @hidden_from_compiler
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if type(leaf) is Deferred:
                leaf.make_ordinary()
        return func(*args, **(kwargs or {}))


def settle() -> None:
    """Computes all that is deferred on this thread."""
    _compute_deferred()
    if function_modes()[-1:] == [_BEFORE_ANY_OPERATOR]:
        _BEFORE_ANY_OPERATOR.__exit__(None, None, None)


def _compute_deferred() -> None:
    while _thread.deferred:
        if type(tensor := _thread.deferred.pop()()) is Deferred:
            tensor.make_ordinary()


class _BeforeAnyOperator(TorchFunctionMode):
    @hidden_from_compiler
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _compute_deferred()
        return func(*args, **(kwargs or {}))


_BEFORE_ANY_OPERATOR: Any = _BeforeAnyOperator()
