"""Our batch norm, pooling, ReLU gradient and changes of layout give what torch's own give."""

import copy
import random
from functools import partial
from math import prod

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from support.kernels import OURS, tuned

LAYOUTS = (torch.contiguous_format, torch.channels_last)
TYPES = (torch.float32, torch.bfloat16)


def images_by(chance, dtype):
    shape = [chance.choice(sizes) for sizes in ((1, 2, 9), (1, 3, 16, 24, 70), (1, 7, 40), (5, 61))]
    return torch.randn(shape).to(dtype).to(memory_format=chance.choice(LAYOUTS))


def trained_once(norm, images, upstream):
    norm = copy.deepcopy(norm)
    (result := norm(images)).backward(upstream)
    of_images, images.grad = images.grad, None
    return result, of_images, [one.grad for one in norm.parameters()], list(norm.buffers())


@pytest.mark.parametrize("dtype", TYPES)
def test_batch_norm_with_its_gradients_and_statistics(threads, dtype):
    chance, differs = random.Random(0), False
    for _ in range(60):
        images = images_by(chance, dtype).requires_grad_(chance.random() < 0.8)
        norm = nn.BatchNorm2d(images.shape[1], momentum=chance.choice([0.1, None]))
        for one in norm.parameters():
            nn.init.normal_(one)
        norm.weight.requires_grad_(chance.random() < 0.8)
        upstream = torch.randn_like(images, memory_format=chance.choice(LAYOUTS))
        with tuned(OURS):
            found = trained_once(norm, images, upstream)
        expected = trained_once(norm, images, upstream)
        limit = 1e-4 if dtype is torch.float32 else 2e-2
        assert_close(found[:2], expected[:2], rtol=limit, atol=limit, check_stride=True)
        assert_close(found[2], expected[2], rtol=10 * limit, atol=100 * limit)
        assert_close(found[3], expected[3], rtol=1e-4, atol=1e-5)
        differs |= not torch.equal(found[0], expected[0])
    assert differs


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batch_norm_keeps_its_digits_far_from_zero(layout):
    images = torch.randn(8, 5, 50, 50) + torch.tensor([0, 3, 100, -1e4, 0])[:, None, None]
    images[:, 4] = 7.1
    images, upstream = images.to(memory_format=layout), torch.randn(images.shape)
    with tuned(OURS):
        found = trained_once(nn.BatchNorm2d(5), images.requires_grad_(), upstream)
    wide = images.detach().double().requires_grad_()
    exact = trained_once(nn.BatchNorm2d(5).double(), wide, upstream.double())
    assert_close(found[:2], exact[:2], rtol=1e-3, atol=1e-3, check_dtype=False)
    assert_close(found[3], exact[3], rtol=1e-5, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_batch_norm_leaves_wild_values_to_torch(value):
    images = torch.randn(4, 20, 9, 9)
    images[1, 3, 2, 2] = value
    norms = [nn.BatchNorm2d(20) for _ in range(2)]
    with tuned(OURS):
        found = norms[0](images), norms[0].state_dict()
    assert_close(found, (norms[1](images), norms[1].state_dict()), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", TYPES)
def test_pooling_picks_the_same_places_among_ties_and_nans(threads, dtype):
    chance = random.Random(0)
    for _ in range(60):
        images = images_by(chance, dtype).round()
        images.masked_fill_(images > 2, torch.nan).masked_fill_(images < 0, -torch.inf)
        geometry = (chance.choice([3, (2, 5)]), chance.choice([1, 2, (9, 64)]), 1)
        ceil_mode = chance.random() < 0.5

        def pooled(images=images, geometry=geometry, ceil_mode=ceil_mode):
            pool = partial(functional.max_pool2d, ceil_mode=ceil_mode, return_indices=True)
            tame = images.nan_to_num(1, 0, -1).requires_grad_()
            mean = functional.avg_pool2d(tame, *geometry, ceil_mode, count_include_pad=ceil_mode)
            return pool(images, *geometry), (mean, *torch.autograd.grad(mean, tame, mean.detach()))

        with tuned(OURS):
            found = pooled()
        expected, limit = pooled(), 1e-5 if dtype is torch.float32 else 3e-2
        assert_close(found[0], expected[0], rtol=0, atol=0, equal_nan=True, check_stride=True)
        assert_close(found[1], expected[1], rtol=limit, atol=limit, check_stride=True)


@pytest.mark.parametrize("dtype", TYPES)
def test_the_gradient_of_a_relu_behind_a_cat(threads, dtype):
    chance = random.Random(0)
    for _ in range(40):
        images = images_by(chance, dtype)
        images.masked_fill_(images > 2, torch.nan).requires_grad_()
        joined = torch.cat([images.detach(), images.relu(), images.relu()], dim=1)
        upstream = torch.randn_like(joined, memory_format=chance.choice(LAYOUTS))
        backward = partial(torch.autograd.grad, joined, images, upstream, True)
        with tuned(OURS):
            found = backward()
        assert_close(found, backward(), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("dtype", [*TYPES, torch.int64, torch.complex64])
def test_copies_into_another_layout_keep_every_bit(threads, dtype):
    chance = random.Random(0)
    for _ in range(150):
        shape = [chance.choice([1, 2, 5, 17, 64, 131]) for _ in range(chance.choice([2, 3, 4, 4]))]
        shape[0] = max(1, min(shape[0], 300_000 // prod(shape[1:])))
        bits = torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8)
        source = bits.view(dtype).permute(chance.sample(range(len(shape)), len(shape)))
        source = chance.choice([source, source, source[1:], source[..., ::2], source.conj()])
        layout = chance.choice(LAYOUTS[: 1 + (len(shape) == 4)])
        with tuned():
            found = source.clone(memory_format=layout)
        expected = source.clone(memory_format=layout)
        assert (found.shape, found.stride()) == (expected.shape, expected.stride())
        stored = [
            torch.empty(0, dtype=torch.uint8).set_(one.untyped_storage())
            for one in (found, expected)
        ]
        assert torch.equal(*stored)


def test_depthwise_convolutions_in_bf16_round_only_once(threads):
    chance = random.Random(0)
    for _ in range(20):
        channels, geometry = (
            chance.choice([16, 21, 72]),
            (chance.choice([1, 2]), chance.choice([0, 1])),
        )
        images = torch.randn(3, channels, 13, 30).to(memory_format=torch.channels_last)
        given = [
            one.bfloat16()
            for one in (images, torch.randn(channels, 1, 3, 3), torch.randn(channels))
        ]

        def both_passes(dtype, given=given, geometry=(*geometry, 1, channels)):
            sources = [one.detach().to(dtype).requires_grad_() for one in given]
            result = functional.conv2d(*sources, *geometry)
            upstream = (torch.arange(result.numel()) % 7 - 3).view(result.shape).to(dtype)
            return result, *torch.autograd.grad(result, sources, upstream)

        with tuned(OURS):
            found = both_passes(torch.bfloat16)
        assert_close(found, both_passes(torch.float64), rtol=2**-8, atol=1e-4, check_dtype=False)
