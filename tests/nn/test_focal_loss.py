import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close

from dlprof_jupyter import DlprofError
from dlprof_jupyter.nn import focal_chunks, focal_loss, sigmoid_focal_loss

REDUCTIONS = ["none", "sum", "mean"]


def by_definition(x, t, alpha=0.25, gamma=2, reduction="none"):
    """In double precision, and with no difference of nearly equal numbers."""
    x, t = x.double(), t.double()
    entropy = -t * functional.logsigmoid(x) - (1 - t) * functional.logsigmoid(-x)
    loss = entropy * (t * (-x).sigmoid() + (1 - t) * x.sigmoid()) ** gamma
    if alpha >= 0:
        loss = loss * (alpha * t + (1 - alpha) * (1 - t))
    return loss if reduction == "none" else getattr(loss, reduction)()


def with_gradient(function, x, t, *settings, scale=0.7):
    x = x.detach().requires_grad_()
    loss = function(x, t, *settings)
    upstream = scale * (1 + torch.arange(loss.numel()) % 2).reshape(loss.shape)
    return loss.detach(), *torch.autograd.grad(loss, x, upstream.to(loss.dtype))


def assert_matches(x, t, *settings, rtol=2e-5, atol=2e-6):
    ours = with_gradient(sigmoid_focal_loss, x, t, *settings)
    theirs = with_gradient(by_definition, x.double(), t, *settings)
    assert_close(ours, theirs, rtol=rtol, atol=atol, check_dtype=False)
    with torch.no_grad():
        assert_close(sigmoid_focal_loss(x.detach().requires_grad_(), t, *settings), ours[0])


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(focal_loss, "_SMALL_ELEMENTS", 0)
    monkeypatch.setattr(focal_chunks, "_ELEMENTS_PER_THREAD", 100 // torch.get_num_threads() + 1)


@pytest.fixture
def x():
    return 3 * torch.randn(7, 5, 11)


@pytest.fixture
def t():
    """Hard and soft."""
    return (2 * torch.rand(7, 5, 11) - 0.5).clamp(0, 1)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("gamma", [0, 0.5, 1, 1.5, 2, 5])
@pytest.mark.parametrize("alpha", [-1, 0, 0.25, 1])
def test_values_and_gradients(x, t, alpha, gamma, reduction, monkeypatch):
    assert_matches(x, t, alpha, gamma, reduction)
    assert_matches(x.double(), t, alpha, gamma, reduction, rtol=1e-7, atol=1e-12)
    monkeypatch.undo()
    assert_matches(x, t, alpha, gamma, reduction)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("gamma", [0, 0.01, 0.5, 1, 2, 3])
@pytest.mark.parametrize("learned_targets", [False, True])
def test_extreme_logits_reach_their_limits(gamma, reduction, learned_targets):
    sizes = torch.tensor([20, 50, 87.5, 88.5, 100, 1e4, 1e30])
    x, t = torch.cartesian_prod(torch.cat([sizes, -sizes]), torch.tensor([0.0, 1.0])).T
    wrong = ((x > 0) != (t > 0)).float()
    t = t.clone().requires_grad_(learned_targets)
    loss, gradient = with_gradient(sigmoid_focal_loss, x, t, -1, gamma, reduction, scale=1)
    limits = with_gradient(lambda x, _: by_limit(x, wrong, reduction), x, t, scale=1)
    assert_close((loss, gradient), limits)


def by_limit(x, wrong, reduction):
    loss = x.abs() * wrong
    return loss if reduction == "none" else getattr(loss, reduction)()


@pytest.mark.parametrize("logit", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("target", [0.0, 1.0])
def test_a_logit_that_is_not_finite_is_not_hidden_and_spoils_no_other(x, t, logit, target):
    x[0, 0, 0], t[0, 0, 0] = logit, target
    assert not sigmoid_focal_loss(x, t, reduction="sum").isfinite()
    loss, gradient = with_gradient(sigmoid_focal_loss, x, t)
    assert (~loss.isfinite()).sum() == 1
    assert gradient.flatten()[1:].isfinite().all()


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_any_strides_shape_and_target_type(x, t, reduction):
    settings = (0.25, 2, reduction)
    assert_matches(x.permute(2, 0, 1), t.permute(2, 0, 1), *settings)
    assert_matches(x[None].mT, t[:1, :1].expand(1, 7, 5, 11).mT, *settings)
    assert_matches(x.flatten()[::2], t.flatten()[::2] > 0.5, *settings)
    assert_matches(x[0, 0, 0], t.long()[0, 0, 0], *settings)
    empty = with_gradient(sigmoid_focal_loss, x[:0], t[:0], *settings)
    expected = with_gradient(by_definition, x[:0], t[:0], *settings)
    assert_close(empty, expected, equal_nan=True, check_dtype=False)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_types_are_calculated_in_fp32(x, t, dtype, reduction):
    x, t = x.to(dtype), t.to(dtype)
    assert sigmoid_focal_loss(x, t, reduction=reduction).dtype == dtype
    assert_matches(x, t, 0.25, 2, reduction, rtol=2 * torch.finfo(dtype).eps)
    with torch.autocast("cpu", dtype):
        loss = sigmoid_focal_loss(x, t, reduction=reduction)
    assert_close(loss, by_definition(x, t, reduction=reduction).float())


def test_a_loss_scale_saves_small_half_gradients():
    x, t = torch.full((300,), -7.0).half(), torch.zeros(300)
    _, ours = with_gradient(sigmoid_focal_loss, x, t, 0.25, 2, "sum", scale=2.0**16)
    _, exact = with_gradient(by_definition, x.double(), t, 0.25, 2, "sum", scale=2.0**16)
    assert_close(ours.double(), exact, rtol=2e-3, atol=0)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_second_derivatives_batched_gradients_and_those_of_targets(reduction):
    x, t = torch.randn(4).double().requires_grad_(), torch.rand(4).double()

    def loss(x, t=t):
        return sigmoid_focal_loss(x, t, 0.3, 1.5, reduction)

    assert torch.autograd.gradcheck(loss, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, x)
    assert torch.autograd.gradcheck(loss, (x, t.clone().requires_grad_()))


def test_a_retained_graph_gives_the_same_gradient_again(x, t):
    loss = sigmoid_focal_loss(x.requires_grad_(), t, reduction="sum")
    (first,) = torch.autograd.grad(3 * loss, x, retain_graph=True)
    (second,) = torch.autograd.grad(loss, x)
    assert_close(first, 3 * second)


def test_compilers_tracers_and_other_devices_get_ordinary_operators(x, t):
    def loss(x, t):
        return sigmoid_focal_loss(x, t, reduction="sum")

    expected = with_gradient(loss, x, t, scale=1)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(with_gradient(compiled, x, t, scale=1), expected)
    assert_close(make_fx(loss)(x + 1, t)(x, t), expected[0])
    assert_close(torch.func.grad(loss)(x, t), expected[1])
    assert loss(x.to("meta"), t.to("meta")).is_meta


def test_nothing_but_the_gradient_is_as_large_as_the_input(x, t):
    with torch.profiler.profile(profile_memory=True) as profiler:
        (sigmoid_focal_loss(x.requires_grad_(), t, reduction="mean") / 3).backward()
    sizes = [event.self_cpu_memory_usage for event in profiler.events()]
    assert sum(size >= x.nbytes for size in sizes) == 1


def test_bad_arguments_are_named(x, t):
    with pytest.raises(DlprofError, match="'average'"):
        sigmoid_focal_loss(x, t, reduction="average")
    with pytest.raises(DlprofError, match=r"\[5, 11\]"):
        sigmoid_focal_loss(x, t[0])
    with pytest.raises(DlprofError, match="int64"):
        sigmoid_focal_loss(x.long(), t)
