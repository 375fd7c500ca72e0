"""The backends of `torch.compile`, which is slow to import."""

import sys
from typing import Any


def backend_named(name: str) -> Any:
    from torch._dynamo import lookup_backend

    return lookup_backend(name)


def allow_many_recompiles() -> None:
    """Dynamo compiles again for each thread count, and would give up after eight."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.config.recompile_limit = dynamo.config.accumulated_recompile_limit


def asks_for_another_try(error: Exception) -> bool:
    """Backends raise these to tell Dynamo to trace again, or to leave a part out."""
    from torch._dynamo import exc

    return isinstance(error, exc.RestartAnalysis | exc.SkipFrame | exc.Unsupported)
