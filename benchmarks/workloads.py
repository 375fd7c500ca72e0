"""The workload set: real architectures with random weights, trained as people ordinarily do."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[], Tensor]

    def step(self) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def _sgd(model: nn.Module) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.SGD(trainable, lr=1e-3, momentum=0.9)


def _mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())))


def _image_classifier(model: nn.Module, batch: int) -> Workload:
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return Workload(model.train(), _sgd(model), lambda: model(images, labels=labels).loss)


def resnet50(batch: int = 4) -> Workload:
    config = transformers.ResNetConfig(num_labels=1000)
    return _image_classifier(transformers.ResNetForImageClassification(config), batch)


def mobilenet_v2(batch: int = 8) -> Workload:
    config = transformers.MobileNetV2Config(num_labels=1000)
    return _image_classifier(transformers.MobileNetV2ForImageClassification(config), batch)


def bert(batch: int = 4) -> Workload:
    model = transformers.BertForSequenceClassification(transformers.BertConfig()).train()
    tokens, labels = torch.randint(30_000, (batch, 128)), torch.randint(2, (batch,))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    return Workload(model, optimizer, lambda: model(tokens, labels=labels).loss)


def gpt2(batch: int = 2) -> Workload:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).train()
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(50_000, (batch, 128))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    return Workload(model, optimizer, lambda: model(tokens, labels=tokens).loss)


class LanguageLstm(nn.Module):
    def __init__(self, words: int = 10_000, width: int = 400) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.decoder = nn.Linear(width, words)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.decoder(self.lstm(self.embedding(tokens))[0]).flatten(0, 1)


def lstm(batch: int = 20) -> Workload:
    model, tokens = LanguageLstm(), torch.randint(10_000, (batch, 36))
    inputs, targets = tokens[:, :-1], tokens[:, 1:].flatten()
    return Workload(model, _sgd(model), lambda: functional.cross_entropy(model(inputs), targets))


class Dlrm(nn.Module):
    def __init__(self, tables: int = 8, rows: int = 100_000, width: int = 64) -> None:
        super().__init__()
        self.bottom = _mlp(13, 512, 256, width)
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(rows, width, mode="sum", sparse=True) for _ in range(tables)
        )
        self.pairs = torch.tril_indices(tables + 1, tables + 1, offset=-1)
        self.top = nn.Sequential(_mlp(width + self.pairs.shape[1], 512, 256), nn.Linear(256, 1))

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        features = self.bottom(dense)
        looked_up = [table(indices) for table, indices in zip(self.tables, sparse, strict=True)]
        vectors = torch.stack([features, *looked_up], dim=1)
        interactions = vectors.bmm(vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([features, interactions], dim=1)).squeeze(1)


def dlrm(batch: int = 1024) -> Workload:
    model = Dlrm()
    dense, sparse = torch.randn(batch, 13), torch.randint(100_000, (8, batch, 10))
    clicks = torch.randint(2, (batch,)).float()
    return Workload(
        model,
        torch.optim.SGD(model.parameters(), lr=1e-3),
        lambda: functional.binary_cross_entropy_with_logits(model(dense, sparse), clicks),
    )


def _conv(
    source: int, result: int, size: int, stride: int = 1, norm: type[nn.Module] = nn.BatchNorm2d
) -> nn.Sequential:
    convolution = nn.Conv2d(source, result, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, norm(result), nn.ReLU(inplace=True))


class InceptionBlock(nn.Module):
    def __init__(self, source: int, width: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            [
                _conv(source, width, 1),
                nn.Sequential(_conv(source, width, 1), _conv(width, width, 3)),
                nn.Sequential(_conv(source, width // 2, 1), _conv(width // 2, width, 5)),
                nn.Sequential(nn.MaxPool2d(3, 1, 1), _conv(source, width, 1)),
            ]
        )

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([branch(images) for branch in self.branches], dim=1)


def inception(batch: int = 16) -> Workload:
    model = nn.Sequential(
        _conv(3, 64, 7, stride=2),
        nn.MaxPool2d(3, 2, 1),
        InceptionBlock(64, 32),
        InceptionBlock(128, 48),
        nn.MaxPool2d(3, 2, 1),
        InceptionBlock(192, 64),
        InceptionBlock(256, 96),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(384, 100),
    )
    images, labels = torch.randn(batch, 3, 96, 96), torch.randint(100, (batch,))
    return Workload(model, _sgd(model), lambda: functional.cross_entropy(model(images), labels))


class FrozenNorm(nn.Module):
    """Batch norm with fixed statistics, as separate operators: the usual way in detection."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        for name, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            self.register_buffer(name, torch.full((channels,), float(value)))

    def forward(self, images: Tensor) -> Tensor:
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        shift = self.bias - self.running_mean * scale
        return images * scale[:, None, None] + shift[:, None, None]


class Bottleneck(nn.Module):
    def __init__(self, source: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _conv(source, width, 1, norm=FrozenNorm),
            _conv(width, width, 3, stride, FrozenNorm),
            _conv(width, 4 * width, 1, norm=FrozenNorm)[:2],
        )
        reshapes = source != 4 * width
        self.skip = _conv(source, 4 * width, 1, stride, FrozenNorm)[:2] if reshapes else None

    def forward(self, images: Tensor) -> Tensor:
        return (self.body(images) + (self.skip(images) if self.skip else images)).relu_()


class RetinaNet(nn.Module):
    """ResNet-50 with its stem and first stage frozen, a feature pyramid, and two shared heads."""

    def __init__(self, classes: int, anchors: int = 9) -> None:
        super().__init__()
        self.classes = classes
        self.stem = nn.Sequential(_conv(3, 64, 7, 2, FrozenNorm), nn.MaxPool2d(3, 2, 1))
        self.stages = nn.ModuleList()
        source = 64
        for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
            rest = (Bottleneck(4 * width, width, 1) for _ in range(blocks - 1))
            self.stages.append(nn.Sequential(Bottleneck(source, width, stride), *rest))
            source = 4 * width
        self.lateral = nn.ModuleList(nn.Conv2d(width, 256, 1) for width in (512, 1024, 2048))
        self.smooth = nn.ModuleList(nn.Conv2d(256, 256, 3, padding=1) for _ in range(3))
        self.coarse = nn.ModuleList(nn.Conv2d(256, 256, 3, 2, 1) for _ in range(2))
        self.classify, self.locate = self._head(anchors * classes), self._head(anchors * 4)
        nn.init.constant_(self.classify[-1].bias, -4.6)
        self.stem.requires_grad_(False)
        self.stages[0].requires_grad_(False)

    @staticmethod
    def _head(outputs: int) -> nn.Sequential:
        tower = (m for _ in range(4) for m in (nn.Conv2d(256, 256, 3, padding=1), nn.ReLU()))
        return nn.Sequential(*tower, nn.Conv2d(256, outputs, 3, padding=1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = [self.stem(images)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        levels = [conv(level) for conv, level in zip(self.lateral, features[2:], strict=True)]
        for fine in (1, 0):
            levels[fine] = levels[fine] + functional.interpolate(levels[fine + 1], scale_factor=2)
        levels = [conv(level) for conv, level in zip(self.smooth, levels, strict=True)]
        levels.append(self.coarse[0](levels[-1]))
        levels.append(self.coarse[1](levels[-1].relu()))

        def per_anchor(head: nn.Module, width: int) -> Tensor:
            maps = (head(level).permute(0, 2, 3, 1) for level in levels)
            return torch.cat([one.reshape(len(images), -1, width) for one in maps], dim=1)

        return per_anchor(self.classify, self.classes), per_anchor(self.locate, 4)


def focal_loss(logits: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2) -> Tensor:
    probability = logits.sigmoid()
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    correct = probability * targets + (1 - probability) * (1 - targets)
    balance = alpha * targets + (1 - alpha) * (1 - targets)
    return (balance * entropy * (1 - correct) ** gamma).sum()


def retinanet(batch: int = 2, classes: int = 264) -> Workload:
    model, images = RetinaNet(classes), torch.randn(batch, 3, 256, 256)
    anchors = 9 * sum((256 // stride) ** 2 for stride in (8, 16, 32, 64, 128))
    matched = torch.rand(batch, anchors) < 0.005
    labels = functional.one_hot(torch.randint(classes, (batch, anchors)), classes)
    targets, boxes = (labels * matched[..., None]).float(), torch.randn(batch, anchors, 4)

    def loss() -> Tensor:
        logits, offsets = model(images)
        located = functional.l1_loss(offsets[matched], boxes[matched], reduction="sum")
        return (focal_loss(logits, targets) + located) / matched.sum()

    return Workload(model, _sgd(model), loss)


def tiny_mlp(batch: int = 16) -> Workload:
    model = nn.Sequential(_mlp(*[32] * 8), nn.Linear(32, 10))
    inputs, labels = torch.randn(batch, 32), torch.randint(10, (batch,))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    return Workload(model, optimizer, lambda: functional.cross_entropy(model(inputs), labels))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    build.__name__: build
    for build in (resnet50, mobilenet_v2, bert, gpt2, lstm, dlrm, inception, retinanet, tiny_mlp)
}


def build(name: str) -> Workload:
    """The same weights, data and random state every time."""
    torch.manual_seed(0)
    return WORKLOADS[name]()
