"""Profile and tune PyTorch on CPUs without leaving the notebook."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dlprof_jupyter.base.errors import DlprofError

if TYPE_CHECKING:
    from dlprof_jupyter.api.distributed import plan_sharding, scale
    from dlprof_jupyter.api.optimization import optimize
    from dlprof_jupyter.api.prediction import predict
    from dlprof_jupyter.api.profile import Profile, compare, load
    from dlprof_jupyter.api.race import race
    from dlprof_jupyter.api.recording import record
    from dlprof_jupyter.api.simulation import simulate
    from dlprof_jupyter.api.tuning import tune
    from dlprof_jupyter.optimization.catalogue import apply_remedies
    from dlprof_jupyter.threads.graph_width import graph_width
    from dlprof_jupyter.threads.settings import set_threads

__all__ = [
    "DlprofError",
    "Profile",
    "apply_remedies",
    "compare",
    "graph_width",
    "load",
    "optimize",
    "plan_sharding",
    "predict",
    "race",
    "record",
    "scale",
    "set_threads",
    "simulate",
    "tune",
]

# Imported on first use, so that importing the package loads neither torch nor pandas.
_HOMES = {
    "Profile": "api.profile",
    "apply_remedies": "optimization.catalogue",
    "compare": "api.profile",
    "graph_width": "threads.graph_width",
    "load": "api.profile",
    "optimize": "api.optimization",
    "plan_sharding": "api.distributed",
    "predict": "api.prediction",
    "race": "api.race",
    "record": "api.recording",
    "scale": "api.distributed",
    "set_threads": "threads.settings",
    "simulate": "api.simulation",
    "tune": "api.tuning",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("dlprof-jupyter")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext dlprof_jupyter`."""
    from dlprof_jupyter.notebook.magics import register

    register(shell)


def _jupyter_labextension_paths() -> list[dict[str, str]]:
    return [{"src": "labextension", "dest": "dlprof-jupyter"}]
