"""What is particular to running plans in C++."""

import _thread
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from dlprof_jupyter.scheduler.policy import Variant
from dlprof_jupyter.scheduler.report import schedules

pytestmark = pytest.mark.usefixtures("force_plan")


def settled(function, *inputs):
    scheduled = torch.compile(function, backend="dlprof")
    for _ in range(8):
        outputs = scheduled(*inputs)
        if isinstance(outputs, torch.Tensor) and outputs.requires_grad:
            outputs.sum().backward()
    assert schedules.latest[-1].chosen and not schedules.latest[-1].note
    return scheduled


def test_every_kind_of_argument_reaches_its_operator():
    def many(x, rows):
        first, second = x.chunk(2, dim=-1)
        images = x.view(1, 2, 4, 8).contiguous(memory_format=torch.channels_last)
        return (
            (rows + 2, rows / 2, 2**first, x.half() * 0.5, x > 0, x * 1j),
            (torch.cat([second, first]), x[:, rows], x.max(1), x.clamp(max=1), x.sum([])),
            (functional.gelu(x, approximate="tanh"), x.div(2, rounding_mode="floor")),
            (functional.avg_pool2d(images, 2), functional.interpolate(images, scale_factor=1.5)),
            (torch.arange(3, dtype=torch.int16, device="cpu"), x + torch.tensor([1.0] * 8)),
            (functional.layer_norm(x, (8,)), functional.pad(x, (1, 0), value=-torch.inf)),
        )

    inputs = torch.randn(8, 8), torch.tensor([0, 3])
    assert_close(settled(many, *inputs)(*inputs), many(*inputs), check_stride=True)


def test_memory_is_reused_only_where_nothing_else_sees_it():
    def reusing(x):
        hidden = x.sin()
        seen = hidden.t()
        return (hidden + 1).relu() * x.t().exp(), seen * 2, 1 - (x + 1), (x * 2) / (x * 3 + 9)

    x = torch.randn(64, 64)
    kept, scheduled = x.clone(), settled(reusing, x)
    earlier = scheduled(x)
    scheduled(x + 1)
    assert_close((earlier, x), (reusing(kept), kept))


def test_nothing_outlives_its_call():
    layer = nn.Linear(8, 8)
    scheduled = settled(lambda x: layer(x).tanh() + layer(x * 2).relu(), torch.randn(4, 8))
    output = scheduled(x := torch.randn(4, 8))
    gone = [weakref.ref(x), weakref.ref(output)]
    del x, output
    assert [one() for one in gone] == [None, None]


@pytest.mark.slow
@pytest.mark.parametrize("plan", [Variant(2, 1, False), Variant(2, 2, False)], ids=str)
def test_an_interrupt_ends_a_long_pass_early(force_plan, plan):
    def chains(x):
        a, b = x, x + 1
        for _ in range(30):
            a, b = (a @ a).tanh(), (b @ b).tanh()
        return torch.rand_like(a + b)

    force_plan(plan)
    scheduled = settled(chains, x := torch.randn(700, 700) / 26)
    state = torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.01, _thread.interrupt_main).start()
        scheduled(x)
    # The last operator has not drawn its number.
    assert torch.equal(state, torch.get_rng_state()) and torch.get_num_threads() == 4
    assert scheduled(x).shape == x.shape


def test_a_second_derivative_is_refused_and_not_taken_for_zero():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    scheduled = settled(lambda x: layer(x).tanh(), x)
    (slope,) = torch.autograd.grad(scheduled(x).sum(), x, create_graph=True)
    assert_close(slope, torch.autograd.grad(layer(x).tanh().sum(), x)[0])
    with pytest.raises(RuntimeError, match="double backward"):
        slope.square().sum().backward()


def test_a_backward_pass_may_come_after_a_call_with_other_sizes():
    layer = nn.Linear(8, 8)

    def model(x):
        return layer(x).reshape(2 * len(x), 4).mean(0).tanh()

    scheduled = torch.compile(model, backend="dlprof", dynamic=True)
    for _ in range(14):
        batches = [torch.randn(rows, 8) for rows in (3, 5)]
        losses = (sum(call(x).sum() for x in batches) for call in (scheduled, model))
        assert_close(*(torch.autograd.grad(one, layer.weight) for one in losses))
    assert not schedules.latest[-1].note
