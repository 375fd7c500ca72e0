"""The stand-in for a convolution. Each remedy that concerns convolutions turns on one part."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlprof_jupyter.optimization.derived import Derived
from dlprof_jupyter.optimization.subject import StandIn, is_plain_float, needs_gradient
from dlprof_jupyter.optimization.winograd import winograd_conv2d

# The function in place, and oneDNN's name and arguments for it.
ACTIVATIONS: dict[type, tuple[Any, str, list[float]]] = {
    nn.ReLU: (torch.relu_, "relu", []),
    nn.ReLU6: (lambda values: functional.hardtanh_(values, 0, 6), "hardtanh", [0.0, 6.0]),
}
_NO_ACTIVATION: tuple[Any, str, list[float]] = (lambda values: values, "none", [])
# Large, so that the shift does not drown the scale.
_PROBE = 4096.0


def is_norm(module: nn.Module) -> bool:
    statistics = (getattr(module, name, None) for name in ("running_mean", "running_var"))
    return all(isinstance(one, Tensor) for one in statistics)


def affine_of(norm: Any) -> tuple[Tensor, Tensor] | None:
    """Each channel's scale and shift, read off the norm's own code. None while it learns them."""
    if _learns(norm):
        return None
    probe = norm.running_mean.new_zeros(2, len(norm.running_mean), 1, 1)
    probe[1] = _PROBE
    shift, far = type(norm).forward(norm, probe).flatten(1)
    return (far - shift) / _PROBE, shift


def _learns(norm: Any) -> bool:
    return isinstance(norm, nn.modules.batchnorm._NormBase) and norm.training


class Absorbed(StandIn):
    """A layer whose work the convolution before it has already done."""

    into: "Convolution"

    def __call__(self, values: Tensor) -> Tensor:
        return values if self.into.folds else self.__wrapped__(values)


class Convolution(StandIn):
    module: nn.Conv2d

    def __init__(self, module: nn.Conv2d) -> None:
        super().__init__(module)
        self.norm: nn.Module | None = None
        self.activation: type | None = None
        self.packs = False
        self.tiles: dict[int, int] = {}
        """Winograd's tile, or 0 for none, by the number of pixels in the batch."""
        self.pointwise: Convolution | None = None
        """Computed here, `rows` rows at a time, while this one's output is still in cache."""
        self.rows = 0
        self.depthwise: Convolution | None = None
        self._prepared: Derived[tuple[Tensor, Tensor | None]] = Derived()

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return (
            isinstance(module, nn.Conv2d)
            and type(module).forward is nn.Conv2d.forward
            and type(module)._conv_forward is nn.Conv2d._conv_forward
            and isinstance(vars(module).get("forward"), Convolution | None)
            and isinstance(module._parameters.get("weight"), nn.Parameter)
            and module.padding_mode == "zeros"
            and not isinstance(module.padding, str)
        )

    @property
    def folds(self) -> bool:
        """A batch norm that is put back into training runs by itself again."""
        return not _learns(self.norm)

    def __call__(self, images: Tensor) -> Tensor:
        if self.depthwise is not None and self.depthwise._pairs:
            return images
        if self.pointwise is not None and self._pairs:
            return self._with_pointwise(images, self.pointwise)
        return self.alone(images)

    @property
    def _pairs(self) -> bool:
        return self.pointwise is not None and self.folds and self.pointwise.folds

    def alone(self, images: Tensor, padding: Any = None) -> Tensor:
        conv, tile = self.module, self._tile_for(images)
        finish, *in_onednn = (self.folds and ACTIVATIONS.get(self.activation)) or _NO_ACTIVATION  # type: ignore[arg-type]
        geometry = (conv.padding if padding is None else padding, conv.stride, conv.dilation)
        if tile or not self._is_inference(images):
            return finish(self._with_autograd(images, tile, geometry[0]))  # type: ignore[no-any-return]
        if self.packs and not _is_channels_last(images):
            images = images.contiguous(memory_format=torch.channels_last)
        weight, bias = self._prepared.get(
            self._sources(), lambda: self._prepare(images.shape), self.folds, self.packs, self.norm
        )
        convolve = torch.ops.mkldnn._convolution_pointwise
        return convolve(images, weight, bias, *geometry, conv.groups, *in_onednn, "")  # type: ignore[no-any-return]

    def _is_inference(self, images: Tensor) -> bool:
        return (
            not torch.compiler.is_compiling()
            and torch.backends.mkldnn.is_available()
            and is_plain_float(images)
            and images.dim() == 4
            and not needs_gradient(images, *self._sources())
            and (self.packs or self.norm is not None)
        )

    def _sources(self) -> Iterator[Tensor]:
        for module in (self.module, self.norm if self.folds else None):
            if module is not None:
                tensors = (*module._parameters.values(), *module._buffers.values())
                yield from (one for one in tensors if one is not None)

    def _prepare(self, shape: torch.Size) -> tuple[Tensor, Tensor | None]:
        conv, (weight, bias) = self.module, self._folded()
        if self.packs:
            settings = (conv.padding, conv.stride, conv.dilation, conv.groups, shape)
            weight = torch.ops.mkldnn._reorder_convolution_weight(weight.detach(), *settings)
        return weight, bias

    def _folded(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.module.weight, self.module.bias
        if self.norm is None or (affine := affine_of(self.norm)) is None:
            return weight, bias
        scale, shift = affine
        return weight * scale[:, None, None, None], shift if bias is None else bias * scale + shift

    def _with_autograd(self, images: Tensor, tile: int, padding: Any) -> Tensor:
        conv = self.module
        # Whichever is smaller takes the norm's scale: the weights, or the output.
        pixels = _pixels(images) // (conv.stride[0] * conv.stride[1])
        on_output = self.norm is not None and self.folds and pixels < conv.weight[0].numel()
        weight, bias = (conv.weight, conv.bias) if on_output else self._folded()
        if tile:
            outputs = winograd_conv2d(images, weight, bias, tile)
            if not _is_channels_last(images) and not _is_channels_last(conv.weight):
                outputs = outputs.contiguous()
        else:
            settings = (conv.stride, padding, conv.dilation, conv.groups)
            outputs = functional.conv2d(images, weight, bias, *settings)
        if on_output and (affine := affine_of(self.norm)):
            scale, shift = (one[:, None, None].to(outputs.dtype) for one in affine)
            return (outputs * scale).add_(shift)
        return outputs

    def _tile_for(self, images: Tensor) -> int:
        if not self.tiles or images.dim() != 4 or not is_plain_float(images):
            return 0
        pixels, sizes = _pixels(images), sorted(self.tiles)
        # The size at which it was measured that is nearest, by ratio.
        for size, larger in zip(sizes, sizes[1:], strict=False):  # noqa: RUF007
            if pixels**2 <= size * larger:
                return self.tiles[size]
        return self.tiles[sizes[-1]]

    def _with_pointwise(self, images: Tensor, pointwise: "Convolution") -> Tensor:
        conv = self.module
        if not self._is_inference(images) or needs_gradient(*pointwise._sources()):
            return pointwise.alone(self.alone(images))
        (above, beside), stride = map(int, conv.padding), conv.stride[0]
        reach = conv.dilation[0] * (conv.kernel_size[0] - 1) + 1
        padded = functional.pad(images, (0, 0, above, above)) if above else images
        height, rows = (padded.shape[2] - reach) // stride + 1, self.rows
        outputs = None
        for image in range(len(images)):
            for top in range(0, height, rows):
                last = min(top + rows, height) - 1
                part = padded[image : image + 1, :, top * stride : last * stride + reach]
                done = pointwise.alone(self.alone(part, (0, beside)))
                if outputs is None:
                    shape = (len(images), done.shape[1], height, done.shape[3])
                    outputs = torch.empty(shape, memory_format=torch.channels_last)
                outputs[image : image + 1, :, top : last + 1] = done
        assert outputs is not None
        return outputs


def _pixels(images: Tensor) -> int:
    return images.numel() // max(1, images.shape[-3])


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) == 1
