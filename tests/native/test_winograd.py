"""Winograd's kernel is a convolution, with or without the native code."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.layers.winograd import TILES, winograd_conv2d

LAYOUTS = (torch.contiguous_format, torch.channels_last)


def relative_error(found, exact):
    return float((found.detach() - exact.detach()).norm() / exact.detach().norm())


@pytest.mark.parametrize("tile", TILES)
def test_any_channels_sizes_and_layouts(threads, tile):
    chance = random.Random(tile)
    for _ in range(30):
        inputs, outputs = (chance.choice([16, 21, 64, 70, 133]) for _ in range(2))
        size = [chance.choice(sizes) for sizes in ((2, 7, 33), (3, 8, 50))]
        shapes = ((chance.choice([1, 5]), inputs, *size), (outputs, inputs, 3, 3))
        given = [torch.randn(one).to(memory_format=chance.choice(LAYOUTS)) for one in shapes]
        given.append(chance.choice([None, torch.randn(2 * outputs)[::2]]))
        present = [one for one in given if one is not None]
        wanted = [one.requires_grad_() for one in chance.sample(present, chance.choice([1, 2]))]
        ours = winograd_conv2d(*given, tile)
        exact = functional.conv2d(*(one.double() for one in present), padding=1)
        upstream = torch.randn_like(ours, memory_format=chance.choice(LAYOUTS))
        results = [(y, *torch.autograd.grad(y, wanted, upstream.to(y))) for y in (ours, exact)]
        assert ours.grad_fn.name() == "_NativeWinogradBackward"
        assert max(map(relative_error, *results)) < 1e-5


def test_second_derivatives_and_batches_of_gradients():
    given = [torch.randn(one, requires_grad=True) for one in ((2, 16, 5, 6), (17, 16, 3, 3), (17,))]
    batch = torch.randn(3, 2, 17, 5, 6)

    def derivatives(result):
        first = torch.autograd.grad(result.square().mean(), given, create_graph=True)
        second = torch.autograd.grad(sum(one.square().sum() for one in first), given, None, True)
        return second, torch.autograd.grad(result, given, batch, is_grads_batched=True)

    expected = derivatives(functional.conv2d(*given, padding=1))
    assert_close(derivatives(winograd_conv2d(*given, 4)), expected, rtol=1e-4, atol=1e-3)


def test_taps_that_see_only_padding_get_no_gradient():
    dl.apply_remedies(model=(layer := nn.Conv2d(32, 32, 3, padding=1)), winograd=True)
    layer(torch.randn(2, 32, 1, 9)).square().sum().backward()
    assert not layer.weight.grad[:, :, ::2].any()


def test_without_the_native_code_it_works_and_says_so(monkeypatch):
    assert not REMEDIES["winograd"].describe({})
    monkeypatch.setenv("DLPROF_NATIVE", "0")
    given = torch.randn(2, 32, 9, 9), torch.randn(32, 32, 3, 3), None
    assert relative_error(winograd_conv2d(*given, 4), functional.conv2d(*given, padding=1)) < 1e-5
    assert "DLPROF_NATIVE=0" in REMEDIES["winograd"].describe({})


def test_beside_channels_last_the_backward_pass_changes_no_layout_between_layers():
    def copies(layers):
        model = nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1) for _ in range(layers)))
        dl.apply_remedies(model=model, winograd=True, channels_last=True)
        loss = model(torch.randn(2, 32, 8, 8)).square().sum()
        with torch.profiler.profile() as profiler:
            loss.backward()
        return sum(one.name == "aten::clone" for one in profiler.events())

    assert copies(5) == copies(2)
