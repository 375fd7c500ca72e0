"""Names modules as the user would: the variable that holds the model, then attribute names."""

import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from torch.nn import Module

from dlprof_jupyter.analysis.events import ModuleNode
from dlprof_jupyter.capture.model_identity import identity_of
from dlprof_jupyter.capture.thread_frames import current_frames
from dlprof_jupyter.profiles.profile import ModelIdentity
from dlprof_jupyter.torch_compat.compiling import is_compiled, without_wrapper

_LIBRARIES = {"torch", "dlprof_jupyter", "transformers", "accelerate", "threading", "concurrent"}
_MOST_REMEMBERED = 100_000


class ModulePaths:
    """Holds modules weakly, so profiling keeps no model alive."""

    def __init__(self, on_first_call: Callable[[ModuleNode, Module], None]) -> None:
        self._on_first_call = on_first_call
        self.roots = ModuleNode("", "")
        self.models: dict[str, ModelIdentity] = {}
        self._recording_thread = threading.get_ident()
        self._nodes: dict[
            tuple[ModuleNode | None, int], tuple[weakref.ref[Module], ModuleNode]
        ] = {}
        self._holders: dict[str, weakref.ref[Module]] = {}
        self._latest: dict[int, tuple[weakref.ref[Module], ModuleNode]] = {}
        self._members: dict[ModuleNode, dict[int, tuple[weakref.ref[Module], str]]] = {}

    def node_of(self, module: Module, caller: tuple[ModuleNode, Module] | None) -> ModuleNode:
        key = (caller[0] if caller else None, id(module))
        known = self._nodes.get(key)
        if known is None or known[0]() is not module:
            if len(self._nodes) > _MOST_REMEMBERED:
                self._nodes.clear()
                self._latest.clear()
            name = self._member_name(module, *caller) if caller else self._root_name(module)
            node = (caller[0] if caller else self.roots).child(
                name,
                _type_name(module),
                compiled=is_compiled(module),
                has_parameters=next(Module.parameters(module), None) is not None,
            )
            if caller is None and (identity := identity_of(module)):
                # A name that several models held in turn stands for none of them.
                is_same = self.models.get(name, identity) == identity
                self.models[name] = identity if is_same else frozenset()
            known = self._nodes[key] = self._latest[id(module)] = (weakref.ref(module), node)
            self._on_first_call(node, module)
        return known[1]

    def node_run_again(self, module: Module) -> ModuleNode:
        """For activation checkpointing, where backward calls a module without its parents."""
        known = self._latest.get(id(module))
        return known[1] if known and known[0]() is module else self.node_of(module, None)

    def _member_name(self, module: Module, node: ModuleNode, parent: Module) -> str:
        known = self._members.get(node, {}).get(id(module))
        if known is None or known[0]() is not module:
            named = parent.named_modules(remove_duplicate=False)
            # A shared module goes by its shortest name.
            ranked = sorted(named, key=lambda pair: pair[0].count("."))
            self._members[node] = {id(m): (weakref.ref(m), name) for name, m in reversed(ranked)}
            known = self._members[node].get(id(module))
        return known[1] if known and known[1] else f"<{_type_name(module)}>"

    def _root_name(self, module: Module) -> str:
        # A module made anew for each call, as in nn.MSELoss()(a, b), is not worth a search.
        earlier = self._holders.get(_type_name(module))
        if earlier is not None and earlier() is None and not list(Module.children(module)):
            self._holders[_type_name(module)] = weakref.ref(module)
            return _type_name(module)
        stacks = (sys._getframe(), current_frames().get(self._recording_thread))
        paths = (_variable_path(module, frame) for frame in stacks)
        name = base = next(filter(None, paths), _type_name(module))
        for number in range(2, _MOST_REMEMBERED):
            holder = self._holders[name]() if name in self._holders else None
            if holder is None or holder is module:
                break
            name = f"{base}#{number}"
        self._holders[name] = weakref.ref(module)
        return name


def _variable_path(module: Module, frame: FrameType | None) -> str | None:
    """The module's path from the largest model that holds it in the user's variables."""
    best: tuple[int, str] | None = None
    for name, value in _user_modules(frame):
        members = list(value.named_modules())
        for path, member in members:
            # Ties go to the outermost scope: a function's parameter is the less telling name.
            if member is module and (best is None or len(members) > best[0]):
                best = len(members), f"{name}.{path}" if path else name
    return best[1] if best else None


def variable_holding(value: object) -> str | None:
    named = (name for name, held in _user_variables(sys._getframe()) if held is value)
    return next(named, None)


@cache
def is_library(module: str) -> bool:
    """Whether this is installed code, such as a framework, with variables of its own."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    if package in _LIBRARIES or package == "__main__" or not isinstance(file, str):
        return package in _LIBRARIES
    path = Path(file)
    folder = path.parents[1] if path.stem == "__init__" else path.parent
    return package in sys.stdlib_module_names or any(folder.glob("*.dist-info"))


def _user_modules(frame: FrameType | None) -> list[tuple[str, Module]]:
    found: dict[int, tuple[str, Module]] = {}
    for name, value in _user_variables(frame):
        # Not isinstance, which would wake lazy proxies.
        if issubclass(type(value), Module):
            found.setdefault(id(value), (name, value))
    return [(name, value) for name, value in found.values() if "_modules" in vars(value)]


def _user_variables(frame: FrameType | None) -> Iterator[tuple[str, Any]]:
    """The outermost scope comes first."""
    scopes = []
    while frame is not None:
        if not is_library(str(frame.f_globals.get("__name__"))):
            scopes += [_locals_of(frame), frame.f_globals]
        frame = frame.f_back
    for scope in reversed(list({id(scope): scope for scope in scopes}.values())):
        for name, value in list(scope.items()):
            if name != "self" and str(name)[:1].isalpha():
                yield name, value


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, reading a function's locals leaves a snapshot that keeps them alive."""
    code, snapshot = frame.f_code, frame.f_locals
    copy = dict(snapshot)
    # Three references are the frame's, ours and the argument: the user holds none from locals().
    only_ours = isinstance(snapshot, dict) and sys.getrefcount(snapshot) <= 3
    if only_ours and code.co_flags & inspect.CO_OPTIMIZED:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return copy


def _type_name(module: Module) -> str:
    return type(without_wrapper(module)).__name__
