"""Our attention gives what torch's own gives, stored in the same way."""

import random
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from support.kernels import OURS, tuned

TORCH = 0


def attended(tensors, upstream=None, **options):
    tensors = [one.detach().requires_grad_() for one in tensors]
    result = scaled_dot_product_attention(*tensors, **options)
    upstream = result.detach().cos() if upstream is None else upstream
    return result, *torch.autograd.grad(result, tensors, upstream)


def stored_somehow(chance, dtype, batch, heads, length, features):
    drawn = partial(torch.randn, dtype=dtype)
    return chance.choice(
        [
            drawn(batch, heads, length, features),
            drawn(batch, length, heads, features).transpose(1, 2),
            drawn(length, batch, heads, 3, features)[..., 1, :].permute(1, 2, 0, 3),
            drawn(heads, length, features).expand(batch, -1, -1, -1),
        ]
    )


def some_mask(chance, dtype, *shape):
    shape = [chance.choice([1, size, size]) for size in shape][chance.choice([0, 2]) :]
    return chance.choice([torch.rand(shape) < 0.6, torch.randn(shape, dtype=dtype)])


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 0.04)])
def test_any_shape_layout_and_mask(threads, dtype, limit):
    torch.manual_seed(0)
    chance, differing = random.Random(0), [0] * 4
    for _ in range(150):
        batch, shared, sharing = (chance.choice([1, 2, 3]) for _ in range(3))
        queries, keys = (chance.choice([1, 5, 16, 49, 96, 150]) for _ in range(2))
        features, heads = chance.choice([1, 8, 20, 64, 80]), shared * sharing
        made = partial(stored_somehow, chance, dtype, batch, features=features)
        tensors = [made(heads, queries), made(shared, keys), made(shared, keys)]
        upstream, mask = made(heads, queries), some_mask(chance, dtype, batch, heads, queries, keys)
        options = chance.choice([{}, {"is_causal": True}, {"attn_mask": mask}])
        options |= {"enable_gqa": sharing > 1, "scale": chance.choice([None, 0.3])}
        with tuned(OURS):
            found = attended(tensors, upstream, **options)
        expected = attended(tensors, upstream, **options)
        for at, pair in enumerate(zip(found, expected, strict=True)):
            scale = 1 + max(float(one.detach().abs().max()) for one in expected)
            assert_close(*pair, rtol=0, atol=limit * scale / 2, check_stride=True)
            differing[at] += not torch.equal(*pair)
    assert min(differing) > 50


@pytest.mark.parametrize("spread", [0.01, 1, 30])
def test_it_is_as_exact_as_torch(spread):
    torch.manual_seed(0)
    tensors = [torch.randn(2, 4, 300, 48) * size for size in (spread, spread, 1)]
    upstream = torch.randn(2, 4, 300, 48)
    exact = attended([one.double() for one in tensors], upstream.double())
    with tuned(OURS):
        found = attended(tensors, upstream)
    for ours, torchs, right in zip(found, attended(tensors, upstream), exact, strict=True):
        assert (ours - right).norm() < 2 * (torchs - right).norm()


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo().min, -1e4])
def test_padding_and_rows_that_see_nothing(fill):
    tensors, mask = torch.randn(3, 2, 2, 70, 16), torch.zeros(2, 1, 70, 70)
    mask[0, :, :, 50:] = mask[1, :, :9] = fill
    with tuned(OURS):
        found = attended(tensors, attn_mask=mask)
    assert_close(found, attended(tensors, attn_mask=mask), rtol=2e-3, atol=2e-3)
    assert not found[2][0, :, 50:].any()


@pytest.mark.parametrize("place", range(3))
def test_nan_shows_in_its_own_head_and_leaves_nothing_behind(place):
    tensors = torch.randn(3, 1, 4, 21, 16)
    tensors[place, 0, 1, 4, 2] = torch.nan
    shorter = torch.randn(3, 1, 4, 3, 16)
    with tuned(OURS):
        found, after = attended(tensors), attended(shorter)
    assert_close(found, attended(tensors), rtol=1e-4, atol=1e-4, equal_nan=True)
    assert_close(after, attended(shorter))


@pytest.mark.parametrize(("forward", "backward"), [(OURS, TORCH), (TORCH, OURS)])
def test_the_two_passes_may_take_different_kernels(forward, backward):
    tensors = torch.randn(3, 2, 3, 60, 32, requires_grad=True)
    with tuned(forward):
        result = scaled_dot_product_attention(*tensors, is_causal=True)
    with tuned(backward):
        result.backward(result.detach().cos())
    assert_close(tuple(tensors.grad), attended(tensors, is_causal=True)[1:], rtol=1e-4, atol=1e-4)


def test_other_types_and_bad_masks_go_to_torch():
    tensors = torch.randn(3, 2, 3, 60, 32)
    with tuned(OURS):
        found = attended(tensors.double())
        with pytest.raises(RuntimeError, match="must match the size"):
            attended(tensors, attn_mask=torch.zeros(60, 59))
    assert_close(found, attended(tensors.double()), rtol=0, atol=0)
