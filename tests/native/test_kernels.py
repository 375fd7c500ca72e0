"""Each way of each tuned kernel gives torch's own results, layouts and errors."""

import random
from itertools import permutations

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from support.kernels import OURS, tuned

WAYS_OF_PRODUCTS = range(1, 5)


def laid_out_anyhow(chance, *shape):
    *batch, rows, columns = shape
    return chance.choice(
        [
            lambda: torch.randn(shape),
            lambda: torch.randn(*batch, columns, rows).mT,
            lambda: torch.randn(*batch, rows + 2, 2 * columns + 1)[..., 1:-1, 1::2],
            lambda: torch.randn(rows, 1).expand(shape),
        ]
    )()


@pytest.mark.parametrize("way", WAYS_OF_PRODUCTS)
def test_products_of_any_shape_and_layout(threads, way):
    chance, differs = random.Random(way), False
    for _ in range(60):
        rows, columns, depth = (chance.choice([1, 5, 16, 49, 130, 515, 1700]) for _ in range(3))
        rows = min(rows, 30_000_000 // (columns * depth))
        left, right = laid_out_anyhow(chance, rows, depth), laid_out_anyhow(chance, depth, columns)
        bias = torch.randn(chance.choice([(columns,), (rows, 1), (rows, columns), ()]))
        batch = laid_out_anyhow(chance, chance.choice([1, 2, 5]), min(rows, 49), depth)

        def products(left=left, right=right, bias=bias, batch=batch):
            into = torch.full((2, len(left), right.shape[1]), torch.nan)
            torch.mm(left, right, out=into[0])
            torch.addmm(bias, left, right, out=into[1])
            scaled = torch.addmm(bias, left, right, beta=0.5, alpha=2)
            many = batch.bmm(right.expand(len(batch), -1, -1))
            return left @ right, torch.addmm(bias, left, right), many, into, scaled

        with tuned(way):
            found = products()
        assert_close(found, expected := products(), rtol=1e-3, atol=5e-3, check_stride=True)
        differs |= not torch.equal(found[0], expected[0])
    assert differs or torch.get_num_threads() == 1


@pytest.mark.parametrize("way", WAYS_OF_PRODUCTS)
def test_infinities_stay_in_their_rows_and_columns(way):
    left, right = torch.rand(37, 300), torch.rand(300, 41)
    left[3, 5], right[7, 40] = torch.inf, torch.nan
    with tuned(way):
        found = left @ right
    assert_close(found, left @ right, equal_nan=True)


def test_the_tuner_tries_every_way_on_real_calls_and_then_settles():
    left, right = torch.randn(43, 2311), torch.randn(2311, 77)
    with tuned():
        results = [(left @ right).numpy().tobytes() for _ in range(80)]
    assert len(set(results[:10])) > 1 and len(set(results[-20:])) == 1


def test_undoing_and_deterministic_mode_give_torchs_own_bits():
    left, right = torch.randn(64, 2000), torch.randn(2000, 64)
    expected = left @ right
    with tuned(OURS):
        assert not torch.equal(left @ right, expected)
        torch.use_deterministic_algorithms(True)
        try:
            assert torch.equal(left @ right, expected)
        finally:
            torch.use_deterministic_algorithms(False)
    assert torch.equal(left @ right, expected)


def test_other_types_and_bad_arguments_go_to_torch():
    wide = torch.randn(64, 64, dtype=torch.complex64)
    expected = wide.conj() @ wide
    with tuned(OURS):
        assert torch.equal(wide.conj() @ wide, expected)
        assert (torch.ones(64, 0) @ torch.ones(0, 64)).eq(0).all()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.ones(64, 64) @ torch.ones(65, 64)
        with pytest.raises(RuntimeError, match="Kernel size"):
            functional.conv2d(torch.ones(1, 16, 2, 2), torch.ones(16, 1, 3, 3), groups=16)


@pytest.mark.parametrize("kind", ["pointwise", "depthwise", "general"])
def test_convolutions_forward_and_backward(threads, kind):
    chance, differs = random.Random(0), False
    for _ in range(40):
        channels, size = chance.choice([3, 16, 21, 72]), chance.choice([5, 9, 40])
        images = torch.randn(chance.choice([1, 4]), channels, size, size + 2)
        weight, geometry = torch.randn(chance.choice([1, 19, 64]), channels, 1, 1), ()
        if kind != "pointwise":
            outer = (channels, 1) if kind == "depthwise" else weight.shape[:2]
            weight = torch.randn(*outer, chance.choice([1, 3]), chance.choice([2, 3])) / outer[1]
            geometry = (chance.choice([1, (2, 3)]), chance.choice([0, 1, (3, 0)]))
            geometry += (chance.choice([1, 2]), channels // outer[1])
        layouts = [torch.contiguous_format, torch.channels_last]
        given = [one.to(memory_format=chance.choice(layouts)) for one in (images, weight)]
        given += [torch.randn(len(weight))] * chance.randrange(2)
        wanted = [one.requires_grad_() for one in chance.sample(given, chance.choice([1, 2]))]

        def both_passes(given=given, wanted=wanted, geometry=geometry):
            result = functional.conv2d(*[*given, None][:3], *geometry)
            return result, *torch.autograd.grad(result.sin().sum() + result.mean(), wanted)

        with tuned(OURS):
            found = both_passes()
        assert_close(found, expected := both_passes(), rtol=1e-3, atol=5e-3)
        for layout in layouts:
            is_so = [one[0].is_contiguous(memory_format=layout) for one in (found, expected)]
            assert is_so[0] == is_so[1]
        differs |= not all(map(torch.equal, found, expected))
    assert differs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.float64])
def test_masks_and_what_is_drawn_after_them_are_torchs_own(dtype):
    def drawn():
        torch.manual_seed(3)
        own, seen = torch.Generator().manual_seed(4), []
        for count, chance in ((312, 0.5), (100_001, 0.9), (300, 0), (624, 1), (1025, 1e-3)):
            seen += [torch.empty(count, dtype=dtype).bernoulli_(chance), torch.randn(1)]
            seen += [torch.empty(count, dtype=dtype).bernoulli_(chance, generator=own)]
        for order in permutations(range(4)):
            ones = torch.ones(3, 1, 20, 14).permute(order)
            seen += [functional.dropout(ones), ones.to(dtype)[..., ::2].bernoulli_(0.5)]
        return seen, torch.get_rng_state(), own.get_state()

    with tuned():
        found = drawn()
    assert_close(found, drawn(), rtol=0, atol=0)


@pytest.mark.parametrize("width", [(), (7,), (64,), (3, 11)])
def test_sparse_rows_are_added_with_their_repeats(threads, width):
    table, rows = torch.randn(500, *width), torch.randint(500, (1, 9000))
    values = torch.randn(9000, *width)
    gradient = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=True)
    with tuned():
        found = table.clone().add_(gradient, alpha=-0.1), gradient.clone().add_(gradient).to_dense()
    expected = table.index_add(0, rows[0], values, alpha=-0.1), 2 * gradient.to_dense()
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_norms_for_clipping():
    tensors = [torch.randn(size) for size in (1, 13, 300_001)] + [torch.randn(9, 7).T]
    tensors += [torch.tensor([1, value]) for value in (torch.inf, torch.nan, 1e30)]
    expected = [torch._foreach_norm(tensors, order) for order in (1, 2)]
    with tuned():
        found = [torch._foreach_norm(tensors, order) for order in (1, 2)]
    assert_close(found, expected, rtol=1e-4, atol=0, equal_nan=True)
