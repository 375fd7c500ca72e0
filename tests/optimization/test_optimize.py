"""The search itself, in real workers. Planted sleeps decide who wins, so no timing is close."""

import os
import time

import psutil
import pytest
import torch
from torch import nn

import dlprof_jupyter as dl
from dlprof_jupyter.optimization import search
from dlprof_jupyter.views.blocks import ViewOptions
from dlprof_jupyter.views.catalogue import encoded
from dlprof_jupyter.views.report_tabs import build_report


def only(patch, *names):
    patch.setattr(search, "REMEDIES", {name: search.REMEDIES[name] for name in names})


def planted():
    """Fusing is faster, oneDNN slower; channels-last gives other results; folding crashes."""
    torch.manual_seed(0)
    layers = (nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4).eval(), nn.Flatten(), nn.Linear(64, 64))
    model, images = nn.Sequential(*layers), torch.randn(2, 3, 6, 6)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        time.sleep(0.005 if optimizer.param_groups[0]["fused"] else 0.04)
        time.sleep(0.05 * ("forward" in vars(model[3])))
        if "forward" in vars(model[1]):
            os._exit(3)
        optimizer.zero_grad()
        loss = model(images).square().mean() * (1 if model[0].weight.is_contiguous() else 2)
        loss.backward()
        optimizer.step()
        return loss

    return step, model, optimizer


@pytest.fixture(scope="module")
def searched():
    subject = planted()
    random = torch.get_rng_state()
    with pytest.MonkeyPatch.context() as patch:
        only(
            patch,
            "fused_optimizer",
            "channels_last",
            "fold_norm",
            "onednn_linear",
            "prepack",
            "bf16",
        )
        patch.setattr(search, "_SHORTEST_RACE", 1.5)
        result = dl.optimize(*subject)
    assert torch.equal(random, torch.get_rng_state())
    return subject, result


def test_every_trial_is_listed_and_only_the_winner_is_kept(searched):
    _, result = searched
    assert list(result.trials[["remedies", "outcome"]].itertuples(index=False, name=None)) == [
        ("fused_optimizer", "kept"),
        ("fused_optimizer+channels_last", "different results"),
        ("fused_optimizer+fold_norm", "failed"),
        ("fused_optimizer+onednn_linear", "slower"),
        ("prepack", "not applicable"),
        ("onednn_linear", "slower"),
        ("fused_optimizer", "confirmed"),
    ]
    assert "status 3" in result.trials["detail"][2]
    assert result.remedies == ("fused_optimizer",)
    assert 1 < result.interval[0] <= result.speedup <= result.interval[1]
    assert not psutil.Process().children()


def test_nothing_changes_before_apply_and_undo_reverses_it(searched):
    (_, model, optimizer), result = searched
    torch.testing.assert_close(model.state_dict(), planted()[1].state_dict(), atol=0, rtol=0)
    assert not optimizer.state and model[0].weight.grad is None
    assert not optimizer.param_groups[0]["fused"]
    result.apply()
    result.apply()
    assert optimizer.param_groups[0]["fused"]
    result.undo()
    assert not optimizer.param_groups[0]["fused"]


def test_the_result_is_shown(searched):
    _, result = searched
    assert "faster" in repr(result) and "different results" in result._repr_html_()
    blocks = encoded(build_report("optimization", ViewOptions()))
    assert {"chart", "table", "code"} <= {block["type"] for block in blocks}


def test_a_step_that_fails_says_why():
    with pytest.raises(dl.DlprofError, match=r"did not run\. ZeroDivisionError"):
        dl.optimize(lambda: 1 / 0, nn.ReLU())
    assert not psutil.Process().children()


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((3, nn.ReLU()), {}, "step must be"),
        ((int, "model"), {}, "model must be"),
        ((int, nn.ReLU(), "adam"), {}, "optimizer must be"),
        ((int, nn.ReLU()), {"allow": ["fp8"]}, "not 'fp8'"),
        ((int, nn.ReLU()), {"budget": 0}, "budget must be"),
        ((int, torch.compile(nn.ReLU())), {}, "is compiled"),
    ],
)
def test_bad_arguments(arguments, options, cause):
    with pytest.raises(dl.DlprofError, match=cause):
        dl.optimize(*arguments, **options)
