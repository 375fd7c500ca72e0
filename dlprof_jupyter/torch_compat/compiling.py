"""`torch.compile`. Dynamo takes over a second to import, so only what compiles does that."""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dlprof_jupyter.torch_compat.module_calls import replaced_call


def backend_named(name: str) -> Any:
    from torch._dynamo import lookup_backend

    return lookup_backend(name)


def compile_frozen(program: Any, file: Path) -> None:
    """Compiles an exported program to a file, with its weights as constants."""
    from torch._inductor import aoti_compile_and_package

    options = {"freezing": True, "cpp.dynamic_threads": True}
    with torch.no_grad():
        aoti_compile_and_package(program, package_path=str(file), inductor_configs=options)


def load_frozen(file: Path) -> Any:
    """A function from a list of tensors to another. It imports no compiler."""
    extension: Any = torch._C
    return extension._aoti.AOTIModelPackageLoader(str(file), "model", False, 1, -1).run


def allow_many_recompiles() -> None:
    """Dynamo compiles again for each thread count, and would give up after eight."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.config.recompile_limit = dynamo.config.accumulated_recompile_limit


def asks_for_another_try(error: Exception) -> bool:
    """Backends raise these to tell Dynamo to trace again, or to leave a part out."""
    from torch._dynamo import exc

    return isinstance(error, exc.RestartAnalysis | exc.SkipFrame | exc.Unsupported)


def is_wrapped_by_dynamo(value: object) -> bool:
    return inspect.isfunction(value) and hasattr(value, "_torchdynamo_orig_callable")


def without_wrapper(module: nn.Module) -> nn.Module:
    """What was given to `torch.compile`, or the module itself."""
    wrapper = getattr(sys.modules.get("torch._dynamo"), "OptimizedModule", ())
    original: Any = module._orig_mod if isinstance(module, wrapper) else module
    return original  # type: ignore[no-any-return]


def is_compiled(module: nn.Module) -> bool:
    if without_wrapper(module) is not module:
        return True
    # Remedies sit in the slot of Module.compile() too, and say whether they compile.
    call = replaced_call(module)
    return call is not None and bool(getattr(call, "compiles", True))


def has_compiled() -> bool:
    """Whether Dynamo has been given any code in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return bool(utilities and utilities.counters["frames"]["total"])


@contextmanager
def without_compiling() -> Iterator[None]:
    """Inside, code that goes through `torch.compile` runs as it was written."""
    if "torch._dynamo" in sys.modules:
        with torch.compiler.set_stance("force_eager"):
            yield
        return
    # Nothing is compiled yet, and under this setting `torch.compile` wraps nothing.
    before = os.environ.get("TORCHDYNAMO_DISABLE", "")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    try:
        yield
    finally:
        os.environ["TORCHDYNAMO_DISABLE"] = before
