"""The functions of torch that are replaced while a recording runs."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch

# Dynamo remembers the original Module.__call__ when imported, so that must precede any patch.
import torch._dynamo
from torch.autograd import profiler

from dlprof_jupyter.torch_compat.call_context import hidden_from_compiler, passed_over_by_compiler

_dynamo: Any = torch._dynamo
_TORCHS_LABELS = ("Optimizer.", "enumerate(DataLoader)")


class Listener(Protocol):
    ignores_modules: bool

    def module_entered(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any: ...
    def backward_entered(self) -> Any: ...
    def loader_entered(self, loader: Any) -> Any: ...
    def left(self, token: Any) -> None: ...
    def label_entering(self, label: Any, name: str, optimizer: Any) -> bool: ...
    def label_left(self, label: Any) -> None: ...
    def compile_started(self) -> None: ...
    def compile_ended(self) -> None: ...


class Patches:
    """Tells a listener about module calls, labels, backward passes and compilation.

    Hooks would change what runs: on modules they turn off the Transformer fast path, and global
    ones make Dynamo compile again. Dynamo does not guard on what is replaced here, and the
    originals are put back while it compiles, so it builds the same code as without a profiler.
    """

    def __init__(self, listener: Listener) -> None:
        self.listener: Listener | None = listener
        self._replaced = [
            (owner, name, getattr(owner, name), wrap(self, getattr(owner, name)))
            for owner, name, wrap in (
                (torch.nn.Module, "__call__", _module_call),
                (torch.autograd, "_engine_run_backward", _backward),
                (torch.utils.data.DataLoader, "__iter__", _loader_start),
                (profiler.record_function, "__enter__", _label_enter),
                (profiler.record_function, "__exit__", _label_exit),
            )
        ]
        for _, _, original, wrapper in self._replaced:
            passed_over_by_compiler(wrapper)
            functools.update_wrapper(wrapper, original)
        self._apply(patched=True)
        # On the instance, because torch.compiler.reset() drops registered callbacks.
        vars(_dynamo.callback_handler).update(
            run_start_callbacks=self._compile_started, run_end_callbacks=self._compile_ended
        )

    def remove(self) -> None:
        # Code may keep a wrapper that it looked up meanwhile; without a listener it only forwards.
        self.listener = None
        self._apply(patched=False)
        for name in ("run_start_callbacks", "run_end_callbacks"):
            vars(_dynamo.callback_handler).pop(name, None)

    def _apply(self, patched: bool) -> None:
        for owner, name, original, wrapper in self._replaced:
            old, new = (original, wrapper) if patched else (wrapper, original)
            if getattr(owner, name) is old:
                setattr(owner, name, new)

    def _compile_started(self, *args: Any) -> None:
        self._apply(patched=False)
        if self.listener:
            self.listener.compile_started()
        type(_dynamo.callback_handler).run_start_callbacks(_dynamo.callback_handler, *args)

    def _compile_ended(self, *args: Any) -> None:
        type(_dynamo.callback_handler).run_end_callbacks(_dynamo.callback_handler, *args)
        if self.listener:
            self.listener.compile_ended()
            self._apply(patched=True)


# A backward graph is compiled while Dynamo watches for frames; compiling these would deadlock.
hidden_from_compiler(Patches._compile_started)
hidden_from_compiler(Patches._compile_ended)


def _module_call(patches: Patches, original: Any) -> Any:
    is_torchs = original is torch.nn.Module._wrapped_call_impl

    def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        listener = patches.listener
        if listener is None or listener.ignores_modules:
            # Doing the original's work here makes this frame cost nothing more.
            if is_torchs and module._compiled_call_impl is None:
                return module._call_impl(*args, **kwargs)
            return original(module, *args, **kwargs)
        token = listener.module_entered(module, args, kwargs)
        try:
            return original(module, *args, **kwargs)
        finally:
            listener.left(token)

    return wrapper


def _announcing(announce: Callable[..., Any], patches: Patches, original: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        listener = patches.listener
        if listener is None:
            return original(*args, **kwargs)
        token = announce(listener, args)
        try:
            return original(*args, **kwargs)
        finally:
            listener.left(token)

    return wrapper


def _announce_backward(listener: Listener, _: Any) -> Any:
    return listener.backward_entered()


def _announce_loader(listener: Listener, args: Any) -> Any:
    return listener.loader_entered(args[0])


hidden_from_compiler(_announce_backward)
hidden_from_compiler(_announce_loader)
_backward = functools.partial(_announcing, _announce_backward)
_loader_start = functools.partial(_announcing, _announce_loader)


def _label_enter(patches: Patches, original: Any) -> Any:
    def wrapper(label: Any) -> Any:
        if listener := patches.listener:
            name = str(label.name)
            if name.startswith("Optimizer.step#"):
                optimizer = sys._getframe(1).f_locals.get("self")
                is_needed = listener.label_entering(label, name, optimizer)
            else:
                is_dynamos = "compile_id=" in name or name.endswith("(dynamo_timed)")
                is_needed = is_dynamos or listener.label_entering(label, name, None)
            # Between windows nothing would see torch's range, which costs more than our timing.
            if not is_needed and name.startswith(_TORCHS_LABELS):
                label.record = None
                return label
        return original(label)

    return wrapper


def _label_exit(patches: Patches, original: Any) -> Any:
    def wrapper(label: Any, *error: Any) -> Any:
        try:
            return None if label.record is None else original(label, *error)
        finally:
            if listener := patches.listener:
                listener.label_left(label)

    return wrapper


def is_call_wrapper(frame: FrameType) -> bool:
    """Whether this is one of the frames that sit between a user's call and torch."""
    return frame.f_code.co_qualname.startswith(("_module_call.", "_announcing."))
