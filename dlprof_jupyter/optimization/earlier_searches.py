"""The latest search on each model, for the next one on the same work to go on from."""

from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from dlprof_jupyter.optimization.changes import remedies_on
from dlprof_jupyter.optimization.outcomes import SearchResult
from dlprof_jupyter.optimization.request import Request
from dlprof_jupyter.trials.kernel_choice import KernelChoice

_searches = WeakIdKeyDictionary()


class EarlierSearch:
    """`work` is equal for steps that call the model in the same way."""

    def __init__(self, model: nn.Module, work: Any, request: Request) -> None:
        self._model = model
        self._conditions = (
            work,
            [(name, one.shape, one.dtype, one.requires_grad) for name, one in _weights(model)],
            remedies_on(model),
            (torch.get_num_threads(), KernelChoice.current()),
            (getattr(request.quality, "__code__", id(request.quality)), request.max_loss),
        )

    @property
    def found(self) -> SearchResult | None:
        conditions, found = _searches.get(self._model, (None, None))
        return found if conditions == self._conditions else None

    def replace(self, found: SearchResult) -> None:
        # An artifact can be as large as the model.
        _searches[self._model] = (self._conditions, found._replace(artifacts={}))


def _weights(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return [one for one in model.named_parameters() if not nn.parameter.is_lazy(one[1])]
