"""The handler of a convolution. Each remedy that concerns convolutions turns on one part."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlprof_jupyter.optimization.changes import Call, Handler, handler_of
from dlprof_jupyter.optimization.layers import conv_pair, region
from dlprof_jupyter.optimization.layers.derived import Derived
from dlprof_jupyter.optimization.layers.guards import (
    PLAIN_TYPES,
    computes_in_float,
    is_dense_float,
    is_plain_call,
    is_plain_float,
    needs_gradient,
)
from dlprof_jupyter.optimization.layers.layout import Relaid, is_last, is_standard, marked, relaid
from dlprof_jupyter.optimization.layers.norms import Affine
from dlprof_jupyter.optimization.layers.winograd import is_tame, winograd_conv2d
from dlprof_jupyter.torch_compat import onednn
from dlprof_jupyter.torch_compat.call_context import without_subclasses_or_modes
from dlprof_jupyter.torch_compat.module_calls import convolves_plainly, own_parameter

_FORWARD = nn.Conv2d.forward
_WINOGRAD_GEOMETRY = ((1, 1), (1, 1), (1, 1), 1)


class Merged(NamedTuple):
    """A convolution, with what has been merged into it on this call."""

    convolution: "Convolution"
    affine: Affine | None = None
    limits: tuple[float, float | None] | None = None
    """Of a ReLU or ReLU6."""


class Work(NamedTuple):
    """What a deferred tensor stands for, and the layers that may still join it, in order."""

    images: Tensor
    stages: tuple[Merged, ...]
    following: tuple[nn.Module, ...]
    ahead: list[tuple[tuple[Merged, ...], Tensor | None]] | None = None
    """What the first convolution computed in advance, until it is used."""

    def compute(self) -> Tensor:
        if self.ahead:
            (stages, outputs), self.stages[0].convolution.usual = self.ahead.pop(), self.stages
            if outputs is not None and stages == self.stages:
                return outputs
        if len(self.stages) == 1:
            outputs = _infer(self.stages[0], self.images)
        else:
            outputs = _infer_pair(*self.stages, images=self.images)
        return _laid_out_like(self.images, outputs)

    def merging(self, **parts: Any) -> "Work":
        return self._replace(stages=(*self.stages[:-1], self.stages[-1]._replace(**parts)))

    def handed_on(self) -> Tensor:
        return region.Deferred.of(self) if self.following else self.compute()


def work_awaiting(module: nn.Module, value: Any) -> Work | None:
    """If this is a deferred tensor, and the module is the next that may join it."""
    work = value.debt.work if type(value) is region.Deferred else None
    if not isinstance(work, Work) or work.following[0] is not module:
        return None
    is_same_mode = value.is_inference() == torch.is_inference_mode_enabled()
    return work if is_same_mode and computes_in_float() and region.Deferred.is_possible() else None


class Convolution(Handler):
    """Its options, by remedy:

    - winograd: the tile, or 0 for none, by the number of pixels in the batch
    - fold_norm: the norm and perhaps the activation that come next
    - fuse_depthwise: the pointwise convolution that comes next and the pixels of a tile, or None
    - prepack
    """

    module: nn.Conv2d

    def __init__(self, module: nn.Conv2d) -> None:
        super().__init__(module)
        self.usual: tuple[Merged, ...] = ()
        """What was merged on the last call."""
        self._alone: Derived[tuple[Tensor, Tensor | None]] = Derived()
        self._folded: Derived[tuple[Tensor, Tensor | None]] = Derived()
        self._in_pair: Derived[tuple[Tensor, Tensor]] = Derived()

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return (
            isinstance(module, nn.Conv2d)
            and type(module).forward is _FORWARD
            and convolves_plainly(module)
            and type(own_parameter(module, "weight")) is nn.Parameter
            and module.padding_mode == "zeros"
            and type(module.padding) is type(module.stride) is type(module.dilation) is tuple
        )

    @property
    def geometry(self) -> onednn.Geometry:
        conv: Any = self.module
        return conv.padding, conv.stride, conv.dilation, conv.groups

    @property
    def packs(self) -> bool:
        return "prepack" in self.options or "fuse_depthwise" in self.options

    def run(self, proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        if is_plain_call(self.module, args, kwargs):
            with without_subclasses_or_modes():
                if (outputs := self._attempt(args[0])) is not None:
                    return outputs
        return proceed(*args, **kwargs)

    def is_ready(self) -> bool:
        if not self.suits(self.module):
            return False
        weight, bias = self.module.weight, self.module.bias
        is_float = is_plain_float(weight) and (bias is None or is_plain_float(bias))
        return is_float and computes_in_float()

    def takes(self, images: Any) -> bool:
        """Whether we can tell what layout, and not what error, the module would give for them."""
        if type(images) not in (Relaid, *PLAIN_TYPES) or not is_dense_float(images):
            return False
        weight, (padding, _, dilation, groups) = self.module.weight, self.geometry
        if images.dim() != 4 or images.shape[1] != weight.shape[1] * groups:
            return False
        for axis, size in enumerate(images.shape[2:]):
            if size + 2 * padding[axis] <= dilation[axis] * (weight.shape[2 + axis] - 1):
                return False
        if type(images) is not Relaid and is_last(images):
            return True
        return (type(images) is Relaid or is_standard(images)) and is_standard(weight)

    def tile_for(self, images: Tensor) -> int:
        tiles = self.options.get("winograd")
        # In a single row or column some taps see only padding, and must get no gradient at all.
        if not tiles or not self.suits_winograd() or min(images.shape[2:]) < 2:
            return 0
        pixels = images.numel() // images.shape[1]
        # The size at which it was measured that is nearest, by ratio.
        return int(tiles[min(tiles, key=lambda size: max(size / pixels, pixels / size))])

    def suits_winograd(self) -> bool:
        return self.geometry == _WINOGRAD_GEOMETRY and self.module.weight.shape[2:] == (3, 3)

    def with_autograd(self, images: Tensor, affine: Affine | None = None) -> Tensor:
        conv, tile = self.module, self.tile_for(images)
        # Whichever is smaller takes the norm's scale: the weights, or the output.
        pixels = images.numel() // (images.shape[1] * conv.stride[0] * conv.stride[1])
        on_output = affine if pixels < conv.weight.shape[1:].numel() else None
        weight, bias = self._scaled(None if on_output else affine)
        if tile and is_tame(images):
            outputs = winograd_conv2d(images, weight, bias, tile)
        else:
            if type(images) is Relaid:
                weight = relaid(weight)
            padding, stride, dilation, groups = self.geometry
            outputs = functional.conv2d(images, weight, bias, stride, padding, dilation, groups)
        if on_output:
            outputs = (outputs * on_output.scale[:, None, None]).add_(
                on_output.shift[:, None, None]
            )
        return _laid_out_like(images, outputs)

    def prepared(self, affine: Affine | None, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight and bias for a call that needs no gradient."""
        weight, bias = self.module.weight, self.module.bias
        packs = self.packs and images.stride(1) == 1 and not self.tile_for(images)
        make = partial(self._prepare, affine, packs, images.shape)
        if affine:
            sources = [weight] if bias is None else [weight, bias]
            return self._folded.get(sources, make, affine, packs, self.geometry)
        return self._alone.get([weight], make, self.geometry)[0] if packs else weight, bias

    def for_pair(self, affine: Affine | None) -> tuple[Tensor, Tensor]:
        conv = self.module
        sources = [conv.weight] if conv.bias is None else [conv.weight, conv.bias]
        return self._in_pair.get(
            sources, lambda: conv_pair.packed(*self._scaled(affine), conv.groups), affine
        )

    def _attempt(self, images: Any) -> Tensor | None:
        conv = self.module
        if not self.is_ready():
            return None
        if (work := work_awaiting(conv, images)) and self.can_follow(work):
            stages = (*work.stages, Merged(self))
            return work._replace(stages=stages, following=work.following[1:]).handed_on()
        region.settle()
        if not self.takes(images):
            return None
        if needs_gradient(images, conv.weight, conv.bias):
            return self.with_autograd(images) if self.tile_for(images) else None
        following = self._following() if region.Deferred.is_possible() else ()
        if not (following or self.packs or self.tile_for(images)):
            return None
        if self.packs and region.is_inside() and type(images) is not Relaid and not is_last(images):
            images = relaid(images)
        ahead = [(self.usual, self._in_advance(images))] if following else None
        return Work(images, (Merged(self),), following, ahead).handed_on()

    def _in_advance(self, images: Tensor) -> Tensor | None:
        """So that a profile shows the time in this layer, and not in the last that joins it."""
        work = Work(images, self.usual, ())
        for convolution, affine, _ in self.usual:
            follows = convolution is self or (
                convolution.is_ready() and convolution.can_follow(work)
            )
            if not follows or (affine and len(affine.scale) != len(convolution.module.weight)):
                return None
        return work.compute() if self.usual else None

    def _following(self) -> tuple[nn.Module, ...]:
        own, pair = self.options.get("fold_norm", ()), self.options.get("fuse_depthwise")
        if pair and (second := handler_of(pair[0], Convolution)):
            return *own, pair[0], *second.options.get("fold_norm", ())[:1]
        return tuple(own[:1])

    def can_follow(self, work: Work) -> bool:
        conv, first = self.module, work.stages[0].convolution
        return (
            first.options.get("fuse_depthwise") is not None
            and not needs_gradient(conv.weight, conv.bias)
            and conv.weight.shape[1:] == (len(first.module.weight), 1, 1)
            and (conv.padding, conv.stride, conv.groups) == ((0, 0), (1, 1), 1)
            and (
                is_standard(conv.weight)
                or (type(work.images) is not Relaid and is_last(work.images))
            )
        )

    def _prepare(
        self, affine: Affine | None, packs: bool, shape: torch.Size
    ) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._scaled(affine)
        if packs:
            return onednn.packed_filters(weight, self.geometry, shape), bias
        return weight, bias

    def _scaled(self, affine: Affine | None) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.module.weight, self.module.bias
        if affine is None:
            return weight, bias
        shift = affine.shift if bias is None else bias * affine.scale + affine.shift
        return weight * affine.scale[:, None, None, None], shift


def _infer(stage: Merged, images: Tensor) -> Tensor:
    convolution, affine, limits = stage
    with torch.no_grad():
        weight, bias = convolution.prepared(affine, images)
        if (tile := convolution.tile_for(images)) and is_tame(images):
            outputs = winograd_conv2d(images, weight, bias, tile)
        else:
            outputs = onednn.convolve(images, weight, bias, convolution.geometry)
        return outputs.clamp_(*limits) if limits else outputs


def _infer_pair(first: Merged, pointwise: Merged, *, images: Tensor) -> Tensor:
    """Each tile of the first one's output is used up while it is still in cache."""
    conv, (_, pixels) = first.convolution.module, first.convolution.options["fuse_depthwise"]
    if not conv_pair.takes(conv):
        return _infer(pointwise, _infer(first, images))
    layers = [(*one.convolution.for_pair(one.affine), one.limits) for one in (first, pointwise)]
    return conv_pair.convolve(images, conv, layers, pixels)


def _laid_out_like(images: Tensor, outputs: Tensor) -> Tensor:
    if type(images) is Relaid:
        outputs = marked(outputs)
    elif is_last(images):
        outputs = outputs.contiguous(memory_format=torch.channels_last)
    elif not is_standard(outputs):
        outputs = outputs.clone(memory_format=torch.contiguous_format)
    return outputs
