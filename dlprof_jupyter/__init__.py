"""Profile and tune PyTorch on CPUs without leaving the notebook."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dlprof_jupyter.base.errors import DlprofError

if TYPE_CHECKING:
    from dlprof_jupyter.analysis.comparison import compare
    from dlprof_jupyter.capture.recording import record
    from dlprof_jupyter.distributed.scaling import scale
    from dlprof_jupyter.distributed.sharding import plan_sharding
    from dlprof_jupyter.formats.loading import load
    from dlprof_jupyter.optimization.catalogue import apply_remedies
    from dlprof_jupyter.optimization.optimizing import optimize
    from dlprof_jupyter.profiles.profile import Profile
    from dlprof_jupyter.projection.predicting import predict
    from dlprof_jupyter.simulation.simulating import simulate
    from dlprof_jupyter.threads.graph_width import graph_width
    from dlprof_jupyter.threads.settings import set_threads
    from dlprof_jupyter.threads.tuning import tune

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
    "record",
    "scale",
    "set_threads",
    "simulate",
    "tune",
]

# Imported on first use, so that importing the package loads neither torch nor pandas.
_HOMES = {
    "Profile": "profiles.profile",
    "apply_remedies": "optimization.catalogue",
    "compare": "analysis.comparison",
    "graph_width": "threads.graph_width",
    "load": "formats.loading",
    "optimize": "optimization.optimizing",
    "plan_sharding": "distributed.sharding",
    "predict": "projection.predicting",
    "record": "capture.recording",
    "scale": "distributed.scaling",
    "set_threads": "threads.settings",
    "simulate": "simulation.simulating",
    "tune": "threads.tuning",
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
    import_module(f"{__name__}.notebook.magics").register(shell)


def _jupyter_labextension_paths() -> list[dict[str, str]]:
    return [{"src": "labextension", "dest": "dlprof-jupyter"}]
