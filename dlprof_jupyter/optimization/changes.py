"""How a remedy takes over a module's calls, and gives them back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from enum import IntEnum, auto
from functools import partial
from typing import Any, ClassVar, TypeVar

from torch import nn

from dlprof_jupyter.torch_compat.call_context import is_under_compiler, passed_over_by_compiler
from dlprof_jupyter.torch_compat.module_calls import own_call, replace_call, replaced_call

Call = Callable[..., Any]
_H = TypeVar("_H", bound="Handler")
_are_off = ContextVar("remedies are off", default=False)


class Depth(IntEnum):
    """The order of a module's handlers, outermost first."""

    OBSERVER = auto()
    ENGINE = auto()
    AROUND = auto()
    REGION = auto()
    COMPILED = auto()
    LAYER = auto()


class Handler:
    """Handles one module's calls. Where its guard fails, it calls `proceed` and nothing else."""

    depth: ClassVar[Depth] = Depth.LAYER
    can_be_compiled: ClassVar[bool] = False
    """Otherwise `torch.compile` meets the module without it."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.options: dict[str, Any] = {}
        """What each remedy that uses it asks for, by the remedy's name."""

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class Changes(ExitStack):
    """Closing it undoes them, in whatever order several are closed."""

    def handle(self, module: nn.Module, kind: type[_H], remedy: str, option: Any = True) -> _H:
        """Remedies share a module's handler of each kind. One that comes again replaces itself."""
        if not isinstance(handlers := replaced_call(module), _Handlers):
            handlers = _Handlers(module)
        self.callback(handlers.withdraw, kind, remedy)
        return handlers.add(kind, remedy, option)


def handler_of(module: nn.Module, kind: type[_H]) -> _H | None:
    handlers = replaced_call(module)
    return handlers.by_kind.get(kind) if isinstance(handlers, _Handlers) else None


def remedies_on(model: nn.Module) -> set[str]:
    calls = (replaced_call(module) for module in model.modules())
    handlers = (one for c in calls if isinstance(c, _Handlers) for one in c.by_kind.values())
    return {remedy for handler in handlers for remedy in handler.options}


@contextmanager
def remedies_off() -> Iterator[None]:
    """On this thread, every module runs the user's own code. Observers still see its calls."""
    before = _are_off.set(True)
    try:
        yield
    finally:
        _are_off.reset(before)


class _Handlers:
    """The module's `forward`, hooks and attributes stay, and its pickles and copies are plain."""

    def __init__(self, module: nn.Module) -> None:
        self.by_kind: dict[type[Handler], Any] = {}
        self._module, self._previous = module, replaced_call(module)
        self._link()
        replace_call(module, self)

    @property
    def compiles(self) -> bool:
        depths = (kind.depth for kind in self.by_kind)
        return self._previous is not None or Depth.COMPILED in depths

    @passed_over_by_compiler
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_under_compiler():
            return self._compilable(*args, **kwargs)
        return (self._observed if _are_off.get() else self._call)(*args, **kwargs)

    def add(self, kind: type[_H], remedy: str, option: Any) -> _H:
        handler: _H = self.by_kind.setdefault(kind, kind(self._module))
        handler.options[remedy] = option
        self._link()
        return handler

    def withdraw(self, kind: type[Handler], remedy: str) -> None:
        if handler := self.by_kind.get(kind):
            handler.options.pop(remedy, None)
            if not handler.options:
                del self.by_kind[kind]
        self._link()
        # The user may have compiled the module since.
        if not self.by_kind and replaced_call(self._module) is self:
            replace_call(self._module, self._previous)

    def _link(self) -> None:
        self._call: Call = self._original
        self._compilable: Call = self._original
        self._observed: Call = self._original
        for kind in sorted(self.by_kind, key=lambda kind: kind.depth, reverse=True):
            self._call = partial(self.by_kind[kind].run, self._call)
            if kind.can_be_compiled:
                self._compilable = partial(self.by_kind[kind].run, self._compilable)
            if kind.depth is Depth.OBSERVER:
                self._observed = partial(self.by_kind[kind].run, self._observed)

    @passed_over_by_compiler
    def _original(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._previous or own_call(self._module))(*args, **kwargs)
