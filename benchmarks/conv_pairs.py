"""The fused kernel against oneDNN's two prepacked calls, on MobileNet's and MnasNet's pairs.

python -m benchmarks.conv_pairs

oneDNN gets channels-last images, and applies the bias and the activation in its own pass. The
ceiling is the gain at the machine's peak, or at its bandwidth if that binds.
"""

import statistics
from functools import partial

import torch
from torch import nn

from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.machine.allocator import keep_memory
from dlprof_jupyter.optimization.layers import conv_pair
from dlprof_jupyter.optimization.remedies.fuse_depthwise import TILES
from dlprof_jupyter.projection.ceilings import measure_ceilings
from dlprof_jupyter.torch_compat import onednn
from dlprof_jupyter.trials.timing import block_ms, in_turns, least_ms_in_turns, race

# The input's side and channels, the kernel, the stride, and the output's channels.
PAIRS = {
    "MobileNet": """112 32 3 1 64, 112 64 3 2 128, 56 128 3 1 128, 56 128 3 2 256, 28 256 3 1 256,
        28 256 3 2 512, 14 512 3 1 512, 14 512 3 2 1024, 7 1024 3 1 1024""",
    "MobileNetV2": """112 32 3 1 16, 112 96 3 2 24, 56 144 3 1 24, 56 144 3 2 32, 28 192 3 1 32,
        28 192 3 2 64, 14 384 3 1 64, 14 384 3 1 96, 14 576 3 1 96, 14 576 3 2 160, 7 960 3 1 160,
        7 960 3 1 320""",
    "MnasNet": """112 48 3 2 24, 56 72 3 1 24, 56 72 5 2 40, 28 120 5 1 40, 28 240 5 2 80,
        14 480 5 1 80, 14 480 3 1 96, 14 576 5 2 192, 7 1152 5 1 192, 7 1152 3 1 320""",
}


def in_onednn(layers, images):
    calls = []
    for layer, activation in zip(layers, (("hardtanh", [0, 6], ""), ("none", [], "")), strict=True):
        geometry = (layer.padding, layer.stride, layer.dilation, layer.groups)
        weight = onednn.packed_filters(layer.weight, geometry, images.shape)
        calls.append((weight, layer.bias, *geometry, *activation))
        images = layer(images)
    convolve = torch.ops.mkldnn._convolution_pointwise.default._op
    return lambda images: convolve(convolve(images, *calls[0]), *calls[1])


def measured(name, numbers, ceilings) -> tuple[float, float]:
    side, channels, kernel, stride, outputs = numbers
    first = nn.Conv2d(channels, channels, kernel, stride, kernel // 2, groups=channels)
    layers = (first, nn.Conv2d(channels, outputs, 1))
    images = torch.randn(1, channels, side, side).contiguous(memory_format=torch.channels_last)
    assert conv_pair.takes(first)
    packed = [
        (*conv_pair.packed(one.weight, one.bias, one.groups), limits)
        for one, limits in zip(layers, ((0, 6), None), strict=True)
    ]
    tiles = [partial(conv_pair.convolve, images, first, packed, tile) for tile in TILES]
    times, usual = least_ms_in_turns(tiles), partial(in_onednn(layers, images), images)
    ours = tiles[place := times.index(min(times))]
    torch.testing.assert_close(result := ours(), usual(), rtol=1e-3, atol=1e-4)
    gain = race(in_turns(*(partial(block_ms, one, 0.02) for one in (usual, ours))), Deadline(1))
    weights = sum(one.weight.numel() for one in layers)
    work, size = 2 * result[0, 0].numel() * weights, 4 * (images.numel() + weights + result.numel())
    curve = ceilings.bandwidth_curve
    bandwidth = next((rate for fits, rate in curve if fits >= size), curve[-1][1])
    ceiling = gain.baseline_ms / 1e3 / max(work / ceilings.peak("float32"), size / bandwidth)
    print(
        f"| {name} | {numbers} | {1e3 * gain.baseline_ms:.0f} µs | {TILES[place]} "
        f"| {gain.ratio:.2f} | {ceiling:.2f} |",
        flush=True,
    )
    return gain.ratio, ceiling


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    keep_memory()
    ceilings = measure_ceilings("")
    print("| Net | Pair | oneDNN | Tile | Gain | Ceiling |\n" + "| --- " * 6 + "|")
    rows = [
        measured(name, tuple(map(int, pair.split())), ceilings)
        for name, pairs in PAIRS.items()
        for pair in pairs.split(",")
    ]
    gains, limits = zip(*rows, strict=True)
    mean = statistics.geometric_mean
    print(
        f"Geometric mean {mean(gains):.2f}x, least {min(gains):.2f}x; ceiling {mean(limits):.2f}x"
    )
