"""Two convolutions as one kernel."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dlprof_jupyter as dl


def layers(chance):
    channels, is_depthwise = chance.choice([3, 16, 21, 72]), chance.random() < 0.6
    between = channels * chance.choice([1, 1, 1, 2]) if is_depthwise else chance.choice([5, 32])
    geometry = [chance.choice(one) for one in ([3, (5, 2)], [1, 2], [0, 1, (2, 0)], [1, 2])]
    first = nn.Conv2d(channels, between, *geometry, channels if is_depthwise else 1)
    second = nn.Conv2d(between, outputs := chance.choice([1, 24, 70]), 1, bias=False)
    activation = chance.choice([nn.ReLU, nn.ReLU6])()
    model = nn.Sequential(
        first, nn.BatchNorm2d(between), activation, second, nn.BatchNorm2d(outputs)
    )
    model(images := 9 * torch.randn(chance.choice([1, 3]), channels, 13, chance.choice([9, 30])))
    return model.eval(), images.to(memory_format=chance.choice(LAYOUTS))


LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("seed", range(24))
@torch.no_grad()
def test_a_pair_gives_what_its_layers_do(seed):
    model, images = layers(chance := random.Random(seed))
    images[0, 0, 2, 2] = chance.choice([1, torch.nan])
    expected = model(images)
    pairs = [("0", "3", chance.choice([1, 7, 24, 10**6]))]
    dl.apply_remedies(model=model, fold_norm=True, fuse_depthwise=pairs)
    with torch.profiler.profile() as profiler:
        found = [model(images) for _ in range(2)]
    assert_close(found, [expected] * 2, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert found[1].squeeze().stride() == expected.squeeze().stride()
    if model[0].groups == 1 or model[0].groups == model[0].out_channels >= 16:
        assert "dlprof_conv_pair::convolve" in {event.name for event in profiler.events()}


@torch.no_grad()
def test_without_native_code_the_layers_run_apart(monkeypatch):
    monkeypatch.setenv("DLPROF_NATIVE", "0")
    model = nn.Sequential(nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 8, 1))
    expected = model(images := torch.randn(2, 16, 9, 9))
    dl.apply_remedies(model=model, fuse_depthwise=True)
    assert_close(model(images), expected)
