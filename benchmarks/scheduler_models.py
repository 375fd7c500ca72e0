"""The scheduler benchmark's models and shapes. They were fixed before the scheduler was written."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.workloads import Dlrm, InceptionBlock

Built = tuple[nn.Module, tuple[Tensor, ...]]


def _mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())))


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.towers = nn.ModuleList(_mlp(256, 512, 512, 256, 128) for _ in range(4))
        self.head = nn.Linear(4 * 128, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(torch.cat([tower(features) for tower in self.towers], dim=1))


class BatchedTowers(nn.Module):
    """Like branches as one batched product, at its best: the weights are stacked already."""

    def __init__(self) -> None:
        super().__init__()
        apart = Towers()
        layers = list(zip(*(tower[::2] for tower in apart.towers), strict=True))
        self.weights = nn.ParameterList(torch.stack([m.weight.T for m in one]) for one in layers)
        self.biases = nn.ParameterList(torch.stack([m.bias[None] for m in one]) for one in layers)
        self.head = apart.head

    def forward(self, features: Tensor) -> Tensor:
        values = features.expand(4, -1, -1)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            values = torch.baddbmm(bias, values, weight).relu_()
        return self.head(values.transpose(0, 1).flatten(1))


def towers(batch: int) -> Built:
    return Towers(), (torch.randn(batch, 256),)


def dlrm(batch: int) -> Built:
    return Dlrm(), (torch.randn(batch, 13), torch.randint(100_000, (8, batch, 10)))


def inception(batch: int) -> Built:
    blocks = [InceptionBlock(source, width) for source, width in ((64, 32), (128, 48), (192, 64))]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 100))
    return model, (torch.randn(batch, 64, 14, 14),)


def mlp_chain(batch: int) -> Built:
    return _mlp(256, *[512] * 6, 10), (torch.randn(batch, 256),)


def conv_chain(batch: int) -> Built:
    layers = [(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(6)]
    return nn.Sequential(*(m for layer in layers for m in layer)), (torch.randn(batch, 64, 14, 14),)


class Benchmark(NamedTuple):
    build: Callable[[int], Built]
    batches: tuple[int, int]
    wide: bool


CASES = {
    "towers": Benchmark(towers, (16, 256), True),
    "dlrm": Benchmark(dlrm, (128, 2048), True),
    "inception": Benchmark(inception, (1, 16), True),
    "mlp_chain": Benchmark(mlp_chain, (16, 256), False),
    "conv_chain": Benchmark(conv_chain, (1, 16), False),
}
