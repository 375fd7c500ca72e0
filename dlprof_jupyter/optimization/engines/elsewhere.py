"""Exports a call that comes in the user's process. Tracing is done on a copy, in a worker."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dlprof_jupyter.optimization.engines import store
from dlprof_jupyter.optimization.engines.calls import NotExportable, Parts, keyword_order
from dlprof_jupyter.optimization.engines.examples import outermost_calls
from dlprof_jupyter.optimization.engines.model_state import ModelState
from dlprof_jupyter.optimization.engines.program import Export
from dlprof_jupyter.optimization.engines.recipe import Recipe
from dlprof_jupyter.trials.copying import Snapshot, snapshot_of
from dlprof_jupyter.trials.worker import Worker


def cached_export(module: nn.Module, args: Any, kwargs: Any, recipe: Recipe) -> Export | None:
    with suppress(NotExportable):
        call = Parts(args, keyword_order(module)(kwargs))
        if found := store.recalled(recipe.key_of_export(ModelState(module), call.form), Export):
            whole = (one.interface.sizes for one in found.programs if not one.path)
            is_there = all(store.recalled(Path(one.folder).name, object) for one in found.programs)
            if is_there and all(rules.checker()(call.sizes()) for rules in whole):
                return found
    return None


def new_export(module: nn.Module, args: Any, kwargs: Any, recipe: Recipe) -> Export:
    """Raises TrialError."""
    with snapshot_of(module, args, kwargs) as snapshot, Worker() as worker:
        return worker.call(_export_copy, snapshot, recipe)


def _export_copy(snapshot: Snapshot, recipe: Recipe) -> Export:
    from dlprof_jupyter.optimization.engines.building import export

    module, args, kwargs = snapshot.restore()
    (calls,) = outermost_calls({"": module}, torch.no_grad()(lambda: module(*args, **kwargs)))
    return export(module, calls, recipe)
