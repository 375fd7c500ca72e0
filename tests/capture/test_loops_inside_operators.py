"""Python loops in places where torch's profiler cannot be restarted."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dlprof_jupyter as dl
from dlprof_jupyter.capture import sampler
from dlprof_jupyter.capture.loop_detector import LoopDetector

from support.models import calls

VALUES = torch.ones(4)
MOST_CALLS = 400_000


class Loop:
    """Runs small operators until recording has stopped."""

    def __init__(self):
        self.was_cut = False

    def __call__(self, value):
        for _ in range(MOST_CALLS):
            VALUES.neg()
            if not torch.autograd.profiler._is_profiler_enabled:
                self.was_cut = True
                break
        return value.detach()


def in_forward(loop, value):
    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value: loop(value).clone())
        backward = staticmethod(lambda ctx, gradient: gradient)

    return Function.apply(value)


def in_backward(loop, value):
    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value: value.clone())
        backward = staticmethod(lambda ctx, gradient: loop(gradient))

    return Function.apply(value)


def in_checkpoint(loop, value):
    return checkpoint(lambda value: (loop(value), value.sin())[1], value, use_reentrant=True)


def in_gradient_hook(loop, value):
    value.register_hook(loop)
    return value


def in_pack_hook(loop, value):
    with torch.autograd.graph.saved_tensors_hooks(loop, lambda packed: packed):
        return value.sin()


@torch.library.custom_op("dlprof_test::looping", mutates_args=())
def looping(value: torch.Tensor) -> torch.Tensor:
    return looping.loop(value).clone()


def in_custom_operator(loop, value):
    looping.loop = loop
    return value + looping(value.detach())


@pytest.mark.parametrize(
    "place",
    [in_forward, in_backward, in_checkpoint, in_gradient_hook, in_pack_hook, in_custom_operator],
)
@pytest.mark.slow
def test_the_loop_is_cut_short_and_recording_goes_on_after_it(monkeypatch, place):
    monkeypatch.setattr(sampler, "WHOLE_EVENTS", 10 * MOST_CALLS)
    model, loop = nn.Linear(4, 4), Loop()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    looping.loop = torch.clone
    looping(VALUES)
    with dl.record() as r:
        place(loop, model(VALUES)).sum().backward()
        optimizer.step()
    assert loop.was_cut
    assert any("recorded in part" in note for note in r.profile.notes)
    assert calls(r.profile, "aten::neg") > 1000
    assert "aten::add_" in set(r.profile.ops.query("phase == 'optimizer'")["name"])


@pytest.mark.parametrize(
    ("delays_us", "is_loop"),
    [
        ([15] * 4, True),
        ([15, 900] * 30, True),
        ([900] * 1000, False),
        ([15, 15, 15, 900] * 5, False),
    ],
)
def test_only_short_calls_make_a_loop(delays_us, is_loop):
    detector = LoopDetector()
    for delay in delays_us:
        detector.note_answer(1000 * delay)
    assert detector.sees_a_loop == is_loop
