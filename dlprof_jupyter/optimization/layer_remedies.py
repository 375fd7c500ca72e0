"""Remedies that change how convolutions and linear layers run: what each needs, and its change."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from math import prod
from typing import Any, TypeVar

import torch
from torch import nn

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.optimization.convolutions import ACTIVATIONS, Absorbed, Convolution
from dlprof_jupyter.optimization.linears import Linear
from dlprof_jupyter.optimization.subject import Changes, NotApplicable, Subject
from dlprof_jupyter.optimization.survey import Survey, Use
from dlprof_jupyter.optimization.winograd import TILES
from dlprof_jupyter.trials.timing import step_times

_Layer = TypeVar("_Layer", Convolution, Linear)
_Found = TypeVar("_Found")

# Below these, the calls or the transforms cost more than the arithmetic that they save.
_FEWEST_WEIGHTS, _FEWEST_CHANNELS = 64 * 64, 32
_CLEAR_GAIN = 1.1
_POINTWISE = ((1, 1), (1, 1), (0, 0))


def plan_fold_norm(subject: Subject, survey: Survey) -> list[tuple[str, ...]]:
    chains: list[tuple[str, ...]] = []
    for conv in survey.convolutions:
        if (norm := survey.feeds.get(conv)) in survey.fixed_norms and norm is not None:
            after = survey.feeds.get(norm)
            is_activation = after is not None and type(subject.module(after)) in ACTIVATIONS
            chains.append((conv, norm, after) if after and is_activation else (conv, norm))
    return _some(chains, "no convolution feeds a frozen or eval-mode batch norm alone")


def fold_norm(subject: Subject, chains: list[tuple[str, ...]], changes: Changes) -> None:
    for path, *followers in chains:
        conv = _stand_in(subject, path, Convolution, changes)
        norm, *activation = map(subject.module, followers)
        changes.set(conv, "norm", norm)
        changes.set(conv, "activation", type(activation[0]) if activation else None)
        for module in (norm, *activation):
            changes.stand_in(module, Absorbed).into = conv


def plan_winograd(subject: Subject, survey: Survey) -> dict[str, dict[int, int]]:
    timed: dict[Any, int] = {}
    plan = {}
    for path, uses in survey.convolutions.items():
        conv: Any = subject.module(path)
        geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
        is_wide = min(conv.weight.shape[:2]) >= _FEWEST_CHANNELS
        if not is_wide or geometry != ((3, 3), (1, 1), (1, 1), (1, 1), 1):
            continue
        tiles = {}
        for use in (use for use in uses if len(use.shape) == 4):
            if (key := (use, conv.weight.shape)) not in timed:
                timed[key] = _best_tile(conv, use)
            tiles[prod(use.shape) // use.shape[1]] = timed[key]
        if any(tiles.values()):
            plan[path] = dict(sorted(tiles.items()))
    if not timed:
        raise NotApplicable(f"no 3 × 3 convolution has stride 1 and {_FEWEST_CHANNELS} channels")
    return _some(plan, "each 3 × 3 convolution is as fast directly")


def winograd(subject: Subject, plan: dict[str, dict[int, int]], changes: Changes) -> None:
    for path, tiles in plan.items():
        changes.set(_stand_in(subject, path, Convolution, changes), "tiles", dict(tiles))


def plan_prepack(subject: Subject, survey: Survey) -> list[str]:
    layers = _untrained({**survey.convolutions, **_large_linears(subject, survey)})
    return _some(layers, "every convolution and large linear layer takes part in a backward pass")


def prepack(subject: Subject, paths: list[str], changes: Changes) -> None:
    for path in paths:
        kind: Any = Convolution if isinstance(subject.module(path), nn.Conv2d) else Linear
        changes.set(_stand_in(subject, path, kind, changes), "packs", True)


def plan_fuse_depthwise(subject: Subject, survey: Survey) -> list[tuple[str, str, int]]:
    timed: dict[Any, int] = {}
    pairs = []
    for path in _untrained(survey.convolutions):
        first: Any = subject.module(path)
        following = survey.feeds.get(path)
        while following and isinstance(vars(subject.module(following)).get("forward"), Absorbed):
            following = survey.feeds.get(following)
        if following not in _untrained(survey.convolutions) or following is None:
            continue
        second: Any = subject.module(following)
        is_pointwise = (second.kernel_size, second.stride, second.padding) == _POINTWISE
        if first.groups == first.in_channels > 1 and is_pointwise:
            use = max(survey.convolutions[path], key=lambda use: prod(use.shape))
            if (key := (use, repr(first), repr(second))) not in timed:
                timed[key] = _best_rows(first, second, use)
            pairs += [(path, following, timed[key])] * bool(timed[key])
    if not timed:
        raise NotApplicable(
            "no depthwise convolution feeds a pointwise one without a backward pass, and with "
            "only folded layers between them"
        )
    return _some(pairs, f"no tile made any of {len(timed)} pairs faster than running them apart")


def fuse_depthwise(subject: Subject, pairs: list[tuple[str, str, int]], changes: Changes) -> None:
    for *paths, rows in pairs:
        first, second = (_stand_in(subject, path, Convolution, changes) for path in paths)
        _pair(first, second, rows, changes)


def plan_onednn_linear(subject: Subject, survey: Survey) -> list[str]:
    return _some(list(_large_linears(subject, survey)), "no large linear layer runs in float32")


def plan_int8(subject: Subject, survey: Survey) -> list[str]:
    if survey.runs_backward:
        raise NotApplicable("it is for inference, and this step trains")
    layers = _untrained(_large_linears(subject, survey))
    return _some(layers, "no large linear layer runs without autograd")


def switch_linears(name: str, subject: Subject, paths: list[str], changes: Changes) -> None:
    for path in paths:
        changes.set(_stand_in(subject, path, Linear, changes), name, True)


def _stand_in(subject: Subject, path: str, kind: type[_Layer], changes: Changes) -> _Layer:
    if not kind.suits(module := subject.module(path)):
        raise ArgumentError(f"{path!r} is not a plain {kind.__name__.lower()} layer.")
    return changes.stand_in(module, kind)


def _pair(first: Convolution, second: Convolution, rows: int, changes: Changes) -> None:
    changes.set(first, "pointwise", second)
    changes.set(first, "rows", rows)
    changes.set(second, "depthwise", first)
    for conv in (first, second):
        changes.set(conv, "packs", True)


def _large_linears(subject: Subject, survey: Survey) -> dict[str, set[Use]]:
    sizes = {path: subject.module(path).get_parameter("weight").numel() for path in survey.linears}
    return {path: uses for path, uses in survey.linears.items() if sizes[path] >= _FEWEST_WEIGHTS}


def _untrained(layers: dict[str, set[Use]]) -> list[str]:
    return [path for path, uses in layers.items() if not any(use.trains for use in uses)]


def _some(found: _Found, otherwise: str) -> _Found:
    if not found:
        raise NotApplicable(otherwise)
    return found


def _best_tile(conv: nn.Conv2d, use: Use) -> int:
    stand_in = Convolution(nn.Conv2d(conv.in_channels, conv.out_channels, 3, padding=1, bias=False))
    stand_in.module.weight = nn.Parameter(conv.weight.detach(), use.weight_gradient)
    images = _images_for(conv, use).requires_grad_(use.input_gradient)
    sources = [one for one in (images, stand_in.module.weight) if one.requires_grad]

    def run(tile: int) -> None:
        stand_in.tiles = {1: tile}
        with torch.enable_grad():
            outputs = stand_in(images)
            if sources:
                torch.autograd.grad(outputs, sources, outputs.detach())

    return _fastest(run, TILES)


def _best_rows(first: nn.Conv2d, second: nn.Conv2d, use: Use) -> int:
    images = _images_for(first, use)
    copies = [vars(conv).get("forward") or Convolution(conv) for conv in deepcopy((first, second))]
    height = use.shape[-2] // first.stride[0]

    def run(rows: int) -> None:
        _pair(copies[0], copies[1], rows, Changes())
        with torch.no_grad():
            _ = copies[0](images) if rows else copies[1].alone(copies[0].alone(images))

    return _fastest(run, {-(-height // parts) for parts in (1, 2, 4, 8)})


def _images_for(conv: nn.Conv2d, use: Use) -> torch.Tensor:
    images = torch.rand(use.shape)
    is_last = conv.weight.stride(1) == 1 and images.dim() == 4
    return images.contiguous(memory_format=torch.channels_last) if is_last else images


def _fastest(run: Callable[[int], None], choices: Iterable[int]) -> int:
    """The choice that clearly beats choice 0, which is the layer as it is; or else 0."""
    best = dict.fromkeys((0, *choices), float("inf"))
    for _ in range(3):
        for choice in best:
            best[choice] = min(best[choice], *step_times(partial(run, choice), 0.003))
    best[0] /= _CLEAR_GAIN
    return min(best, key=best.__getitem__)
