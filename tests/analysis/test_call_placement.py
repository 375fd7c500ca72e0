"""Library calls are drawn where their operator ran nothing else."""

import random
from itertools import combinations

import torch

import dlprof_jupyter as dl
from dlprof_jupyter.analysis.call_placement import TiedCall, placed
from dlprof_jupyter.analysis.events import CallTree, Event, Signature
from dlprof_jupyter.analysis.library_calls import LibraryCall

GEMM = LibraryCall("mkl", "gemm")


def operators(*spans):
    return CallTree(Event(Signature("aten::op"), 0, *span) for span in spans).events


def drawn(events, *calls):
    tied = [TiedCall(GEMM, events[0], *call) for call in calls]
    return [(one.start, one.start + one.length, one.op.depth) for one in placed(tied, events)]


def test_a_lone_call_follows_the_copy_of_the_bias():
    addmm = operators((0, 1000), (10, 300), (980, 990))
    assert drawn(addmm, (500,)) == [(480, 980, 0)]


def test_several_calls_go_between_the_operators_inside():
    convolution = operators((0, 1000), (10, 100), (500, 600), (950, 990))
    assert drawn(convolution, (300,), (300,)) == [(200, 500, 0), (650, 950, 0)]


def test_a_printed_start_is_kept_unless_the_clocks_disagree():
    convolution = operators((0, 1000), (10, 100), (600, 700))
    assert drawn(convolution, (200, 95), (100, 800)) == [(100, 300, 0), (800, 900, 0)]


def test_a_call_that_outlasts_its_operators_own_time_goes_further_in():
    wrapper = operators((0, 1000), (10, 990), (20, 100))
    assert drawn(wrapper, (800,)) == [(190, 990, 1)]


def test_nothing_crosses_whatever_the_times():
    draw, total = random.Random(0), 0
    for _ in range(300):
        edges = sorted(draw.sample(range(1000), 2 * draw.randrange(5)))
        events = operators((0, 1000), *zip(edges[::2], edges[1::2], strict=True))
        calls = [
            (draw.randrange(400), draw.choice([None, draw.randrange(-50, 1050)]))
            for _ in range(draw.randrange(1, 6))
        ]
        spans = drawn(events, *calls)
        total += len(spans)
        spans += [(event.start, event.end, event.depth - 1) for event in events]
        for outer, inner in combinations(sorted(spans, key=lambda span: span[2]), 2):
            is_apart = outer[1] <= inner[0] or inner[1] <= outer[0]
            is_inside = outer[2] < inner[2] and outer[0] <= inner[0] and inner[1] <= outer[1]
            assert is_inside if outer[2] < 0 else is_apart or is_inside
    assert total > 500


def test_a_recording_draws_each_product_of_a_plain_convolution():
    convolution = torch.nn.ConvTranspose2d(8, 8, 3).double()
    with dl.record() as recording:
        convolution(torch.ones(6, 8, 16, 16).double()).sum().backward()
    events = recording.profile.events
    starts = (events["start_ms"] * 1e6).round()
    ends = starts + (events["total_ms"] * 1e6).round()
    calls = events.index[events["kind"] == "mkl"]
    assert len(calls) >= 6
    for call in calls:
        crossing = (starts < ends[call]) & (ends > starts[call])
        assert list(events.index[crossing & (events["depth"] >= events["depth"][call])]) == [call]
