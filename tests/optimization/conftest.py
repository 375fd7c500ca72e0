import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from dlprof_jupyter.nn import FrozenBatchNorm2d
from dlprof_jupyter.optimization.engines import elsewhere
from dlprof_jupyter.optimization.engines.handler import InEngine
from dlprof_jupyter.optimization.engines.libraries import advice_on_missing
from dlprof_jupyter.optimization.remedies.engines import OLDEST_TORCH
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.torch_compat.versions import advice_on_older_than


def norm_with_statistics(kind, channels):
    norm = kind(channels)
    with torch.no_grad():
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 2)
    return norm


def network(kind):
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        norm_with_statistics(kind, 32),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 32, 3, 2, 1, groups=32, bias=False),
        norm_with_statistics(kind, 32),
        nn.ReLU6(),
        nn.Conv2d(32, 32, 1),
        nn.Conv2d(32, 40, 3, padding=1, bias=False),
        norm_with_statistics(kind, 40),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(160, 64),
    )


@pytest.fixture
def training():
    def build(optimizer=torch.optim.AdamW, norm=FrozenBatchNorm2d):
        torch.manual_seed(0)
        model, images = network(norm), torch.randn(2, 3, 18, 14)
        labels, updater = torch.tensor([1, 5]), optimizer(model.parameters())

        def step():
            updater.zero_grad()
            loss = functional.cross_entropy(model(images), labels)
            loss.backward()
            updater.step()
            return loss.detach()

        return Subject(step, model, updater)

    return build


@pytest.fixture
def inference():
    def build():
        torch.manual_seed(0)
        model, images = network(nn.BatchNorm2d).eval(), torch.randn(2, 3, 18, 14)
        return Subject(torch.no_grad()(lambda: model(images)), model, None)

    return build


@pytest.fixture
def engines_export_here(monkeypatch):
    """On a copy in this process, which saves starting a worker. It counts engines' answers."""
    if words := advice_on_older_than(OLDEST_TORCH) or advice_on_missing("onnxruntime", "openvino"):
        pytest.skip(words)
    seen, outputs_of = SimpleNamespace(answers=0, exports=[]), InEngine._outputs

    def new_export(module, args, kwargs, recipe):
        copied = copy.deepcopy((module, args, kwargs))
        with torch.inference_mode(False), torch.random.fork_rng():
            seen.exports.append(
                elsewhere._export_copy(SimpleNamespace(restore=lambda: copied), recipe)
            )
        return seen.exports[-1]

    def counted(*arguments):
        outputs = outputs_of(*arguments)
        seen.answers += outputs is not None
        return outputs

    monkeypatch.setattr(elsewhere, "new_export", new_export)
    monkeypatch.setattr(InEngine, "_outputs", counted)
    return seen
