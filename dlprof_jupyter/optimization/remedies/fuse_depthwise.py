"""Runs a depthwise and a pointwise convolution as one kernel, in tiles that stay in cache."""

from copy import deepcopy
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import nn

from dlprof_jupyter.base.checks import whole
from dlprof_jupyter.native.loading import obstacle
from dlprof_jupyter.optimization.changes import Changes, handler_of
from dlprof_jupyter.optimization.choosing import (
    fastest,
    handle_layer,
    images_for,
    make_watchable,
    untrained,
)
from dlprof_jupyter.optimization.layers.convolution import Convolution
from dlprof_jupyter.optimization.layers.region import add_regions
from dlprof_jupyter.optimization.remedy import NotApplicable, Remedy, some
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey, Use
from dlprof_jupyter.optimization.work_shares import Shares

_Pair = tuple[str, str, int]
_POINTWISE = ((1, 1), (1, 1), (0, 0))
TILES, _UNTIMED_TILE = (12, 24, 48, 96), 24
# Operations in the time of one byte from memory, on the most lopsided of common machines.
_BALANCE, _LEAST_GAIN = 20, 0.1


class FuseDepthwise(Remedy):
    name = "fuse_depthwise"
    summary = "Depthwise and pointwise convolutions run together, this many pixels at a time."
    saves = Shares(convolutions=0.1)
    trial_cost = 1.5

    def plan(self, subject: Subject, survey: Survey) -> list[_Pair]:
        timed: dict[Any, int] = {}
        pairs, paths = [], untrained(survey.convolutions, "convolution")
        for path in paths:
            first, following = subject.module(path), survey.feeds.get(path)
            handler = handler_of(first, Convolution)
            for _ in handler.options.get("fold_norm", ()) if handler else ():
                following = following and survey.feeds.get(following)
            if following in paths and _can_pay(first, second := subject.module(following)):
                if words := obstacle("conv_pair"):
                    raise NotApplicable(words)
                use = max(survey.convolutions[path], key=lambda use: prod(use.shape))
                if (key := (use, repr(first), repr(second))) not in timed:
                    timed[key] = self._best_tile(first, second, use) if len(use.shape) == 4 else 0
                if timed[key]:
                    pairs.append((path, following, timed[key]))
        some(
            timed,
            "no depthwise convolution feeds a pointwise one directly or through folded layers",
        )
        return some(pairs, f"no tile made any of {len(timed)} pairs faster than running them apart")

    def everything(self, subject: Subject) -> list[_Pair]:
        neighbours = pairwise(subject.paths_of(Convolution.suits))
        return [(*two, _UNTIMED_TILE) for two in neighbours if _is_pair(*map(subject.module, two))]

    def apply(self, subject: Subject, artifact: list[_Pair], changes: Changes) -> None:
        layers = []
        for first, second, pixels in artifact:
            layers.append(handle_layer(subject, second, Convolution, self.name, changes, None))
            option = (layers[-1], whole("pixels", pixels))
            layers.append(handle_layer(subject, first, Convolution, self.name, changes, option))
        add_regions(subject, [pair[0] for pair in artifact], self.name, changes)
        make_watchable(layers)

    def _best_tile(self, first: Any, second: Any, use: Use) -> int:
        pair, images = nn.Sequential(*deepcopy((first, second))), images_for(use, is_last=True)
        self.apply(Subject(pair.eval, pair, None), [("0", "1", 1)], Changes())
        handler: Any = handler_of(pair[0], Convolution)

        def run(pixels: int) -> None:
            handler.options[self.name] = (pair[1], pixels) if pixels else None
            with torch.no_grad():
                pair(images)

        return fastest(run, TILES)


def _is_pair(first: Any, second: Any) -> bool:
    return bool(first.groups == first.in_channels > 1 and _is_pointwise(second))


def _is_pointwise(conv: Any) -> bool:
    return (conv.kernel_size, conv.stride, conv.padding) == _POINTWISE


def _can_pay(first: Any, second: Any) -> bool:
    """Fusing saves writing and reading each value between the two, and no arithmetic."""
    if first.groups > 1 or _is_pointwise(first):
        return _is_pair(first, second)
    operations = 2 * (first.weight[0].numel() + second.out_channels)
    return _is_pointwise(second) and bool(_LEAST_GAIN * operations <= 2 * 4 * _BALANCE)
