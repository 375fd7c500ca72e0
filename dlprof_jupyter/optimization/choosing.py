"""Which layers a remedy takes, and which of its variants is fastest for each."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.optimization.changes import Changes
from dlprof_jupyter.optimization.layers.convolution import Convolution
from dlprof_jupyter.optimization.layers.guards import is_plain_float
from dlprof_jupyter.optimization.layers.linear import Linear
from dlprof_jupyter.optimization.remedy import some
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey, Use
from dlprof_jupyter.torch_compat.write_watch import move_out_of_files
from dlprof_jupyter.trials.timing import sample

_CLEAR_GAIN = 1.1


def handle_layer(
    subject: Subject, path: str, kind: Any, remedy: str, changes: Changes, option: Any = True
) -> nn.Module:
    assert kind in (Convolution, Linear)
    if not kind.suits(module := subject.module(path)):
        raise ArgumentError(f"{path!r} is not a plain {kind.__name__.lower()} layer.")
    changes.handle(module, kind, remedy, option)
    return module


def make_watchable(modules: Iterable[nn.Module]) -> None:
    """For layers from whose weights something will be derived."""
    tensors = {one for module in modules for one in (*module.parameters(), *module.buffers())}
    move_out_of_files(filter(is_plain_float, tensors))


def large_linears(subject: Subject, survey: Survey) -> dict[str, set[Use]]:
    return {p: uses for p, uses in survey.linears.items() if Linear.is_large(subject.module(p))}


def untrained(layers: dict[str, set[Use]], kind: str) -> list[str]:
    """Raises NotApplicable if there is none."""
    some(layers, f"no {kind} runs in float32")
    found = [path for path, uses in layers.items() if not any(use.trains for use in uses)]
    return some(found, f"every {kind} runs under autograd")


def images_for(use: Use, is_last: bool) -> torch.Tensor:
    layout = torch.channels_last if is_last else torch.contiguous_format
    return torch.rand(use.shape, dtype=torch.float32).contiguous(memory_format=layout)


def fastest(run: Callable[[int], None], choices: Iterable[int]) -> int:
    """The choice that clearly beats choice 0, which is the layer as it is; or else 0."""
    best = dict.fromkeys((0, *choices), float("inf"))
    for _ in range(3):
        for choice in best:
            best[choice] = min(best[choice], *sample(partial(run, choice), 0.003))
    best[0] /= _CLEAR_GAIN
    return min(best, key=best.__getitem__)
