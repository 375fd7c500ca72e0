import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()
        )
        self.head = nn.Linear(16 * 16 * 16, classes)

    def forward(self, images):
        return self.head(self.backbone(images).flatten(1))


class Trainer:
    def __init__(self, classes=10, frozen=False, layout=torch.contiguous_format):
        torch.manual_seed(0)
        self.model = Net(classes).to(memory_format=layout)
        self.model.backbone.requires_grad_(not frozen)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.layout = layout

    def train(self, steps, **loader_options):
        model = self.model
        data = TensorDataset(torch.ones(8 * steps, 3, 16, 16), torch.ones(8 * steps).long())
        for images, labels in DataLoader(data, batch_size=8, **loader_options):
            self.optimizer.zero_grad()
            logits = model(images.contiguous(memory_format=self.layout))
            nn.functional.cross_entropy(logits, labels).backward()
            self.optimizer.step()


def calls(profile, name):
    return profile.ops["calls"][profile.ops["name"] == name].sum()


def phase_ms(profile):
    return dict(profile.phases.itertuples(index=False))
