"""A call of a model, inside which layers may hand each other tensors in a special state.

Such a tensor turns into an ordinary one as soon as any other code touches it, and outside a region
none is made. So a layer that is called by itself gives what it always gave.
"""

import gc
import threading
import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dlprof_jupyter.optimization.changes import Call, Changes, Depth, Handler
from dlprof_jupyter.optimization.layers.raw_access import RawReaders
from dlprof_jupyter.optimization.layers.raw_copies import RawCopies
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.torch_compat.call_context import (
    function_modes,
    hidden_from_compiler,
    is_inside_autograd_function,
    without_subclasses_or_modes,
)
from dlprof_jupyter.torch_compat.module_calls import is_bare
from dlprof_jupyter.torch_compat.trees import tree_leaves
from dlprof_jupyter.torch_compat.write_watch import is_stored_in, users_of

# These leave their fast path if they find any mode, even an idle one.
_MIND_MODES = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.is_inside = False
        self.deferred: list[_Debt] = []


_thread = _ThisThread()


def is_inside() -> bool:
    return _thread.is_inside


class Special(Tensor):
    """Never made directly: a tensor takes on a subclass of this, and later gives it up."""

    def make_ordinary(self) -> None:
        raise NotImplementedError

    def as_subclass(self, cls: Any) -> Any:
        # torch's own asks no `__torch_function__`.
        make_ordinary(self)
        return self.as_subclass(cls)


class Region(Handler):
    depth = Depth.REGION

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.is_inside:
            if isinstance(self.module, _MIND_MODES):
                settle()
            return proceed(*args, **kwargs)
        if raw_readers().found and not _runs_only_torch(self.module):
            # The modules that it holds may still be regions of their own.
            return proceed(*args, **kwargs)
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
        # What was deferred may turn out special in another way.
        while isinstance(leaf, Special):
            leaf.make_ordinary()


@cache
def raw_readers() -> RawReaders:
    def prepare(values: Any) -> None:
        settle()
        make_ordinary(values)

    def retreat() -> None:
        """An extension is first imported, maybe in the middle of a `forward`."""
        _thread.is_inside = False
        settle()
        make_ordinary(_all_alive(Special))

    return RawReaders(prepare, retreat)


@cache
def raw_copies() -> RawCopies:
    return RawCopies(hidden_from_compiler(lambda tensor: make_ordinary(tensor)))


def _runs_only_torch(module: nn.Module) -> bool:
    forward = type(module).forward
    if not is_bare(module) or type(module).__call__ is not nn.Module.__call__:
        return False
    if forward is nn.Sequential.forward:
        return all(map(_runs_only_torch, module.children()))
    homes = (type(module).__module__, getattr(forward, "__globals__", {}).get("__name__", ""))
    return not list(module.children()) and all(one.startswith("torch.nn.") for one in homes)


def add_regions(subject: Subject, paths: Iterable[str], remedy: str, changes: Changes) -> None:
    """Around every module that holds one of these, as the user may call any of them."""
    # Built now, and not in the middle of a call.
    raw_copies()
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

    debt: "_Debt"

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
        with without_subclasses_or_modes():
            made.debt = debt = _Debt(made, work)
        made.__class__ = Deferred
        _thread.deferred.append(debt)
        if not function_modes():
            _BEFORE_ANY_OPERATOR.__enter__()
        return made

    @hidden_from_compiler
    def make_ordinary(self) -> None:
        self.debt.pay()

    @classmethod
    @hidden_from_compiler
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if type(leaf) is Deferred:
                leaf.make_ordinary()
        return func(*args, **(kwargs or {}))


class _Debt:
    """Outlives its tensor, since constructors such as `torch.Tensor(x)` make aliases unasked."""

    def __init__(self, tensor: Tensor, work: Computation) -> None:
        self.work: Computation | None = work
        """Needs no gradient."""
        # With no callback, in which Python would swallow an interrupt.
        self._tensor = weakref.ref(tensor)
        self._storage, self._is_inference = tensor.untyped_storage(), tensor.is_inference()

    @hidden_from_compiler
    def pay(self) -> None:
        tensor: Any = self._tensor()
        has_aliases = users_of(self._storage) > (tensor is not None)
        if self.work is None or (tensor is None and not has_aliases):
            return
        with (
            without_subclasses_or_modes(),
            torch.autocast("cpu", enabled=False),
            torch.inference_mode(self._is_inference),
            torch.no_grad(),
        ):
            result, self.work = self.work.compute(), None
            if has_aliases:
                make_ordinary(result)
                for one in _all_alive(Tensor):
                    if is_stored_in(one, self._storage):
                        one.data = result
            if tensor is not None:
                del tensor.debt
                tensor.data, tensor.__class__ = result, type(result)


def _all_alive(kind: type) -> list[Any]:
    return [one for one in gc.get_objects() if issubclass(type(one), kind)]


def settle() -> None:
    """Computes all that is deferred on this thread."""
    _compute_deferred()
    if function_modes()[-1:] == [_BEFORE_ANY_OPERATOR]:
        _BEFORE_ANY_OPERATOR.__exit__(None, None, None)


def _compute_deferred() -> None:
    while _thread.deferred:
        _thread.deferred.pop().pay()


class _BeforeAnyOperator(TorchFunctionMode):
    @hidden_from_compiler
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _compute_deferred()
        return func(*args, **(kwargs or {}))


_BEFORE_ANY_OPERATOR: Any = _BeforeAnyOperator()
