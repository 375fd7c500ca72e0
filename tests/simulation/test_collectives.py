import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from dlprof_jupyter.simulation.collectives import Network, fit_curve, fit_curves

SIZES = [1 << power for power in range(4, 28)]


def link(size):
    """50 us of latency, and a bandwidth that grows to 2 GB/s."""
    return 0.05 + size / 2e6 * (1 + 3 / (1 + size / 1e5))


def test_the_fit_holds_between_and_beyond_its_sizes():
    curve = fit_curve((size, link(size)) for size in SIZES)
    for size in np.geomspace(1, 1e10, 200):
        assert curve.ms(size) == approx(link(size), rel=0.06)
    assert (curve.latency_ms, curve.bytes_per_ms) == approx((0.05, 2e6), rel=0.02)


@given(st.lists(st.tuples(st.integers(1, 1 << 32), st.floats(1e-3, 1e4)), min_size=1, max_size=12))
@pytest.mark.slow
def test_any_samples_give_a_continuous_curve_that_never_falls(samples):
    curve = fit_curve(samples)
    times = np.array([curve.ms(size) for size in np.geomspace(0.5, 1e11, 30)])
    assert (times > 0).all() and (np.diff(times) >= -1e-9 * times[1:]).all()
    for knot in curve.sizes:
        assert curve.ms(knot * (1 - 1e-14)) == approx(curve.ms(knot * (1 + 1e-14)), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "ranks", "traffic"),
    [("all_reduce", 2, 1), ("all_reduce", 8, 1.75), ("all_gather", 8, 7), ("all_to_all", 4, 0.75)],
)
def test_other_kinds_and_rank_counts_follow_a_ring(kind, ranks, traffic):
    network = Network(2, fit_curves(("all_reduce", size, 0.1 + size / 1e6) for size in SIZES))
    assert network.ms(kind, 1e8, ranks) == approx(0.1 * (ranks - 1) + 100 * traffic, rel=0.01)
    assert network.ms(kind, 1e8, 1) == 0
