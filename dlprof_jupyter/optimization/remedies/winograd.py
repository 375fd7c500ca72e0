"""3 × 3 convolutions by Winograd's algorithm, with the tile timed for each layer and size."""

from math import prod
from typing import Any

import torch
from torch import nn

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.native.loading import library, obstacle
from dlprof_jupyter.optimization.changes import Changes, handler_of
from dlprof_jupyter.optimization.choosing import fastest, handle_layer, images_for
from dlprof_jupyter.optimization.layers.convolution import Convolution
from dlprof_jupyter.optimization.layers.layout import is_standard, marked
from dlprof_jupyter.optimization.layers.region import Region
from dlprof_jupyter.optimization.layers.winograd import TILES
from dlprof_jupyter.optimization.remedies.channels_last import ConvertsInput
from dlprof_jupyter.optimization.remedy import Remedy, some
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey, Use
from dlprof_jupyter.optimization.work_shares import Shares
from dlprof_jupyter.torch_compat.call_context import without_subclasses

# Below this, the transforms cost more than the arithmetic that they save.
_FEWEST_CHANNELS = 32


class Winograd(Remedy):
    name = "winograd"
    summary = "3 × 3 convolutions use Winograd's algorithm: the tile, by pixels in the batch."
    saves = Shares(convolutions=0.4)
    trial_cost = 1.5
    helped_by = ("channels_last",)

    def plan(self, subject: Subject, survey: Survey) -> dict[str, dict[int, int]]:
        timed: dict[Any, int] = {}
        plan = {}
        for path in filter(survey.convolutions.__contains__, subject.paths_of(_fits)):
            conv: Any = subject.module(path)
            tiles = {}
            for use in (use for use in survey.convolutions[path] if len(use.shape) == 4):
                if (key := (use, conv.weight.shape)) not in timed:
                    timed[key] = _best_tile(conv, use)
                tiles[prod(use.shape) // use.shape[1]] = timed[key]
            if any(tiles.values()):
                plan[path] = dict(sorted(tiles.items()))
        some(timed, f"no 3 × 3 convolution has stride 1 and {_FEWEST_CHANNELS} channels")
        return some(plan, "each 3 × 3 convolution is as fast directly")

    def everything(self, subject: Subject) -> dict[str, dict[int, int]]:
        return {path: {1: max(TILES)} for path in subject.paths_of(_fits)}

    def apply(self, subject: Subject, artifact: Any, changes: Changes) -> None:
        # Built now, and not in the middle of a call.
        library("winograd")
        for path, tiles in artifact.items():
            if not all(size > 0 and tile in (0, *TILES) for size, tile in tiles.items()):
                raise ArgumentError(f"Winograd's tile is 0, 2 or 4 for each size, not {tiles}.")
            handle_layer(subject, path, Convolution, self.name, changes, dict(tiles))

    def describe(self, artifact: Any) -> str:
        return f"It gains far less, since {words}." if (words := obstacle("winograd")) else ""


def _fits(module: Any) -> bool:
    if not Convolution.suits(module) or not Convolution(module).suits_winograd():
        return False
    return bool(min(module.weight.shape[:2]) >= _FEWEST_CHANNELS)


def _best_tile(conv: nn.Conv2d, use: Use) -> int:
    layer = nn.Conv2d(conv.in_channels, conv.out_channels, 3, padding=1, bias=False)
    layer.weight = nn.Parameter(conv.weight.detach(), use.weight_gradient)
    is_relaid = handler_of(conv, ConvertsInput) is not None
    images = images_for(use, is_relaid or not is_standard(conv.weight))
    sources = [
        one
        for one in (images.requires_grad_(use.input_gradient), layer.weight)
        if one.requires_grad
    ]
    handler = Changes().handle(layer, Convolution, Winograd.name)

    def step() -> None:
        outputs = layer(marked(images.view_as(images)) if is_relaid else images)
        if sources:
            with without_subclasses():
                torch.autograd.grad(outputs, sources, outputs.detach())

    def run(tile: int) -> None:
        handler.options[Winograd.name] = {1: tile}
        with torch.enable_grad():
            Region(layer).run(step)

    return fastest(run, TILES)
