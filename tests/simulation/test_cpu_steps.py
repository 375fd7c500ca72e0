import pytest
import torch
from pytest import approx
from torch import nn

import dlprof_jupyter as dl


def sent_ms(result, name):
    return result.timeline.query("name == @name and lane == 'gloo'")["total_ms"].sum()


def test_the_parts_of_a_step_add_up(profile):
    result = dl.simulate(profile)
    assert not result.on_gpu
    assert result.critical_path["total_ms"].sum() == approx(result.step_ms)
    assert 0 < result.active_ms <= result.kernel_sum_ms * (1 + 1e-9)
    assert result.kernel_sum_ms < result.step_ms
    assert "data loading" in set(result.idle["cause"])


def test_gpu_overheads_are_not_lent_to_a_cpu(profile):
    with pytest.raises(dl.DlprofError, match="ran on a CPU"):
        dl.simulate(profile, overheads="shared")


def test_a_profile_without_steps_says_how_to_get_them():
    with dl.record() as recording:
        torch.ones(3).exp()
    with pytest.raises(dl.DlprofError, match="no recorded step"):
        dl.simulate(recording.profile)


def test_sparse_gradients_grow_with_the_batch_and_dense_ones_do_not():
    model = nn.Sequential(nn.EmbeddingBag(10_000, 16, sparse=True), nn.Linear(16, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with dl.record(full=True) as recording:
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randint(10_000, (32, 5))).sum().backward()
            optimizer.step()
    for scale in (1, 4):
        # At 1 MB/s, a thousand bytes take a millisecond.
        result = dl.simulate(recording.profile, ranks=2, network=1e-3, batch_scale=scale)
        assert sent_ms(result, "sparse_all_reduce") == approx(scale * 32 * 5 * 16 * 4 / 1000)
        assert sent_ms(result, "all_reduce") == approx(170 * 4 / 1000)
