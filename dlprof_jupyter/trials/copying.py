"""Copies a step with everything it uses, as one graph of objects, for a worker to run."""

import inspect
import io
import os
import pickle
import random
import shutil
import sys
import sysconfig
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from multiprocessing.shared_memory import SharedMemory
from pathlib import PurePath
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.nn.utils.parametrize import is_parametrized

from dlprof_jupyter.base.errors import ArgumentError, TrialError
from dlprof_jupyter.base.interrupts import interrupts_deferred
from dlprof_jupyter.torch_compat.compiling import is_wrapped_by_dynamo
from dlprof_jupyter.torch_compat.module_calls import replace_call, replaced_call
from dlprof_jupyter.torch_compat.optimizers import replace_gathering, replaced_gathering
from dlprof_jupyter.trials import framework_state
from dlprof_jupyter.trials.kernel_choice import KernelChoice
from dlprof_jupyter.trials.sandbox.confinement import checked_before_repeats, watch_files_named_in
from dlprof_jupyter.trials.scratch import scratch_folder

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_weakly_held: list[Any] = []


@dataclass(frozen=True)
class Snapshot:
    """Small enough to pass to a worker; the objects themselves are in a file."""

    path: str
    threads: int

    def moved_to(self, path: PurePath) -> "Snapshot":
        """So that it outlives the worker that made it."""
        return Snapshot(os.fspath(shutil.move(self.path, os.fspath(path))), self.threads)

    def restore(self) -> tuple[Any, ...]:
        """In a worker: a new copy of the objects, under the caller's settings and random state."""
        torch.set_num_threads(self.threads)
        watch_files_named_in(self.path)
        try:
            objects, settings, left_out = torch.load(self.path, weights_only=False, mmap=False)
        except Exception as error:
            raise TrialError(f"The copy of the step could not be loaded: {error!r}") from error
        for put_back, *arguments in left_out:
            put_back(*arguments)
        _apply(settings)
        framework_state.register_transformers()
        step, *others = objects
        return step if isinstance(step, torch.nn.Module) else checked_before_repeats(step), *others


@contextmanager
def snapshot_of(
    step: Any, *others: Any, cpu_only: bool = True, found: list[Any] | None = None
) -> Iterator[Snapshot]:
    """Objects that were shared stay shared in the copy, and so does the memory of views.

    `found` is filled with every module and optimizer that is copied, and is itself copied last.
    """
    if not callable(step):
        raise ArgumentError(f"step must be a function, not {_type_of(step)}.")
    with ExitStack() as stack:
        _copy_by_value(step, stack)
        path = str(stack.enter_context(scratch_folder()) / "step.pt")
        try:
            # Interrupted, torch's writer outlives the file, and then aborts the process.
            with interrupts_deferred(), open(path, "wb") as file, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _Pickler.left_out, _Pickler.cpu_only = [], cpu_only
                _Pickler.found = [] if found is None else found
                objects = (step, *others) if found is None else (step, *others, found)
                content = (objects, _settings(), _Pickler.left_out)
                torch.save(content, file, pickle_module=_pickling(), pickle_protocol=4)
        except Exception as error:
            raise TrialError(_why_not(step, others, error)) from error
        finally:
            _Pickler.left_out, _Pickler.found = [], []
        yield Snapshot(path, torch.get_num_threads())


def names_used_by(step: Any) -> dict[str, Any]:
    """The globals and closure variables that a step reads itself."""
    function = _function_of(step)
    if function is None:
        return {}
    names = dict(cloudpickle.cloudpickle._function_getstate(function)[1]["__globals__"])
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            names[name] = cell.cell_contents
    return names


class _NotOnCpu(Exception):
    """A GPU runs behind its host, so our timers would not measure the step."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    left_out: list[Any] = []  # noqa: RUF012
    """Pickling drops gradients and what remedies install, so calls that restore them come last."""
    found: list[Any] = []  # noqa: RUF012
    cpu_only = True

    def reducer_override(self, value: Any) -> Any:
        if (
            self.cpu_only
            and isinstance(value, torch.Tensor)
            and not (value.is_cpu or value.is_meta)
        ):
            raise _NotOnCpu(value.device)
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            self.found.append(value)
        if isinstance(value, torch.nn.Parameter) and value.grad is not None:
            self.left_out.append((setattr, value, "grad", value.grad))
        if isinstance(value, torch.nn.Module) and (call := replaced_call(value)):
            if inspect.isfunction(call):
                raise pickle.PicklingError(
                    "a copy would lose what model.compile() did; use torch.compile(model)"
                )
            self.left_out.append((replace_call, value, call))
        if isinstance(value, torch.optim.Optimizer) and (gather := replaced_gathering(value)):
            self.left_out.append((replace_gathering, value, gather))
        if framework_state.shares_its_state(value):
            put_back = framework_state.put_back_shared_states
            if not any(entry[0] is put_back for entry in self.left_out):
                self.left_out.append((put_back, framework_state.shared_states()))
            return framework_state.sharing_instance, (type(value),)
        if isinstance(value, SharedMemory):
            # It is pickled by name, so the copy would write to the caller's memory.
            return _unshared, (bytes(value.buf or b""),)
        if isinstance(value, PurePath):
            # In one piece, for the sandbox to find.
            return type(value), (str(value),)
        if isinstance(value, torch.nn.Module) and is_parametrized(value):
            # Its class is made on the fly, and refuses pickling for that reason alone.
            return object.__new__, (type(value),), torch.nn.Module.__getstate__(value)
        if type(value) in (weakref.ref, weakref.WeakMethod):
            # Learning-rate schedulers and trainers leave these on optimizers and models.
            return _weak_again, (type(value), value())
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            # Such as torch.classes, which comes along with any code that has a `.classes`.
            for name in (name for name, module in list(sys.modules.items()) if module is value):
                return import_module, (name,)
        # Dynamo also wraps methods of torch's optimizers, and those are found by name.
        if is_wrapped_by_dynamo(value) and not (value.__module__ or "").startswith("torch.optim."):
            raise pickle.PicklingError(
                "a function wrapped by torch.compile cannot be copied; pass the plain function"
            )
        return super().reducer_override(value)


def _unshared(content: bytes) -> SharedMemory:
    memory = SharedMemory(create=True, size=len(content))
    memory.unlink()
    assert memory.buf is not None
    memory.buf[: len(content)] = content
    return memory


def _weak_again(kind: Any, target: Any) -> Any:
    if target is None:
        return weakref.ref(set())
    # What kept the original alive may not have been copied.
    _weakly_held.append(getattr(target, "__self__", None) if kind is weakref.WeakMethod else target)
    return kind(target)


def _pickling() -> ModuleType:
    """torch.save keeps shared storage shared, and takes its pickler from a module."""
    module = ModuleType("pickling")
    vars(module).update(vars(pickle), __name__="pickling", Pickler=_Pickler)
    return module


def _function_of(step: Any) -> Any:
    while isinstance(step, partial):
        step = step.func
    function = getattr(step, "__func__", step)
    return function if inspect.isfunction(function) else None


def _copy_by_value(step: Any, stack: ExitStack) -> None:
    """Importing the step's module again would build a second model, unlinked from the copy."""
    function = _function_of(step)
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    source = getattr(module, "__file__", None)
    if module is None or not source or source.startswith(_LIBRARIES):
        return
    is_ours = module.__name__.partition(".")[0] == __name__.partition(".")[0]
    if not is_ours and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
        cloudpickle.register_pickle_by_value(module)
        stack.callback(cloudpickle.unregister_pickle_by_value, module)


def _settings() -> dict[str, Any]:
    return {
        "random": (random.getstate(), np.random.get_state(), torch.get_rng_state()),
        "grad": torch.is_grad_enabled(),
        "dtype": torch.get_default_dtype(),
        "kernels": KernelChoice.current(),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
    }


def _apply(settings: dict[str, Any]) -> None:
    for restore, state in zip(
        (random.setstate, np.random.set_state, torch.set_rng_state), settings["random"], strict=True
    ):
        restore(state)  # type: ignore[operator]
    torch.set_grad_enabled(settings["grad"])
    torch.set_default_dtype(settings["dtype"])
    settings["kernels"].apply()
    torch.set_autocast_enabled("cpu", settings["autocast"][0])
    torch.set_autocast_dtype("cpu", settings["autocast"][1])


def _why_not(step: Any, others: tuple[Any, ...], error: Exception) -> str:
    if isinstance(error, _NotOnCpu):
        return f"The step uses a GPU ({error}), and this is for CPUs. For GPUs, see dl.simulate."
    failure = error if isinstance(error, OSError) else error.__context__
    if isinstance(failure, OSError):
        return f"The step could not be copied to {tempfile.gettempdir()}: {failure}."
    suspects = {f"`{name}`": value for name, value in names_used_by(step).items()}
    suspects |= {f"argument {place}": value for place, value in enumerate(others, 2)}
    for name, value in suspects.items():
        if not _can_be_copied(value):
            return (
                f"The step cannot be copied to a worker process, because it uses {name} "
                f"({_type_of(value)}): {error}. Take iterators, open files and loggers out of "
                "the step; for data, fetch one batch beforehand."
            )
    return f"The step cannot be copied to a worker process: {error}."


def _can_be_copied(value: Any) -> bool:
    class Probe(_Pickler):
        def persistent_id(self, value: Any) -> Any:
            return 0 if isinstance(value, torch.Tensor) else None

    try:
        Probe(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True


def _type_of(value: Any) -> str:
    name = type(value).__name__
    return f"{'an' if name[0] in 'AEIOaeio' else 'a'} {name}"
