"""A model with something for every remedy to work on, and many ways in which to trip one."""

import torch
from torch import nn
from torch.nn import functional


class FrozenNorm(nn.Module):
    """As detectors write it."""

    def __init__(self, channels):
        super().__init__()
        self.eps = 1e-5
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(channels) + 0.5)

    def forward(self, images):
        scale = (self.weight * (self.running_var + self.eps).rsqrt()).reshape(1, -1, 1, 1)
        return images * scale + (
            self.bias.view(1, -1, 1, 1) - self.running_mean[:, None, None] * scale
        )


class FocalLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = 2.0

    def forward(self, logits, targets):
        p = logits.sigmoid()
        entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return (entropy * (p + targets - 2 * p * targets) ** self.gamma).mean()


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, padding=1)
        self.norm = batch_norm(32)
        self.relu = nn.ReLU(inplace=True)
        self.wide = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), FrozenNorm(32), nn.ReLU())
        self.separable = nn.Sequential(
            nn.Conv2d(32, 32, 3, 2, 1, groups=32, bias=False),
            batch_norm(32),
            nn.ReLU6(inplace=True),
            nn.Conv2d(32, 32, 1, bias=False),
            FrozenNorm(32),
        )
        self.dropout = nn.Dropout(0.2)
        self.hidden, self.head = nn.Linear(128, 64), nn.Linear(64, 5)
        self.up = nn.ConvTranspose2d(32, 2, 2, 2)
        self.criterion = FocalLoss()

    def features(self, images):
        x = self.relu(self.norm(self.stem(images)))
        x = x + self.wide(x)
        return self.separable(self.dropout(x))

    def forward(self, images, path="logits"):
        def rows(x):
            return (x.view if images.is_contiguous() else x.reshape)(len(x), -1)

        if path == "reuses the convolution":
            raw = self.stem(images)
            return self.relu(self.norm(raw)) + raw
        if path == "overwrites the input":
            images = images.clone()
            raw = self.stem(images)
            images[:, 0].zero_()
            return self.norm(raw) + images.sum()
        if path == "writes through a view":
            x = self.stem(images)
            rows(x)[:, ::3] = 0
            return self.wide(x) + torch.rand_like(x)
        features = self.features(images)
        self.stash = features if path == "stashes" else None
        if path == "map":
            return {"map": self.up(features), "features": features}
        pooled = rows(functional.adaptive_avg_pool2d(features, 2))
        return self.head(self.relu(self.hidden(pooled)))


PATHS = (
    "logits",
    "map",
    "stashes",
    "reuses the convolution",
    "writes through a view",
    "overwrites the input",
)
"""The last one cannot be differentiated."""
