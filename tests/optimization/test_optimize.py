"""The search itself, in real workers. Planted sleeps decide who wins, so no timing is close."""

import os
import time

import psutil
import pytest
import torch
from torch import nn

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.changes import remedies_on
from dlprof_jupyter.torch_compat.optimizers import replaced_gathering
from dlprof_jupyter.views.blocks import ViewOptions
from dlprof_jupyter.views.catalogue import encoded
from dlprof_jupyter.views.report_tabs import build_report

pytestmark = pytest.mark.slow


def planted():
    """Fusing is faster; channels-last gives other results; folding crashes."""
    torch.manual_seed(0)
    layers = (nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4).eval(), nn.Flatten(), nn.Linear(64, 64))
    model, images = nn.Sequential(*layers), torch.randn(2, 3, 6, 6)
    model[1].requires_grad_(False)
    optimizer = torch.optim.Adam([*model[0].parameters(), *model[3].parameters()])

    def step():
        time.sleep(0.002 if replaced_gathering(optimizer) else 0.1)
        if "fold_norm" in remedies_on(model):
            os._exit(3)
        optimizer.zero_grad()
        loss = model(images).square().mean() * (2 if "channels_last" in remedies_on(model) else 1)
        loss.backward()
        optimizer.step()
        return loss

    return step, model, optimizer


@pytest.fixture(scope="module")
def searched():
    subject = planted()
    random = torch.get_rng_state()
    names = ("fused_optimizer", "channels_last", "fold_norm", "prepack", "compile")
    result = dl.optimize(*subject, only=names)
    assert torch.equal(random, torch.get_rng_state())
    return subject, result


def test_every_trial_is_listed_and_only_the_winner_is_kept(searched):
    _, result = searched
    last = result.trials["remedies"].str.split("+").str[-1]
    first_tries = result.trials.groupby(last).first()
    assert first_tries["outcome"].to_dict() == {
        "fused_optimizer": "kept",
        "channels_last": "different results",
        "fold_norm": "failed",
        "prepack": "not applicable",
        "compile": "not allowed",
    }
    assert "status 3" in first_tries["detail"]["fold_norm"]
    assert result.remedies == ("fused_optimizer",) and result.interval[0] > 1
    assert not psutil.Process().children()


def test_nothing_changes_before_apply_and_undo_reverses_it(searched):
    (_, model, optimizer), result = searched
    torch.testing.assert_close(model.state_dict(), planted()[1].state_dict(), atol=0, rtol=0)
    assert not optimizer.state and model[0].weight.grad is None
    assert not replaced_gathering(optimizer)
    result.apply()
    result.apply()
    assert replaced_gathering(optimizer)
    result.undo()
    assert not replaced_gathering(optimizer)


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
        ((int, nn.ReLU()), {"only": ["fast"]}, "only may name .* not 'fast'"),
        ((int, nn.ReLU()), {"only": "bf16", "skip": "bf16"}, "leave no remedy"),
        ((int, nn.ReLU()), {"quality": 0.9}, "quality must be a function"),
        ((int, nn.ReLU()), {"max_loss": 0.1}, "needs quality"),
        ((int, nn.ReLU()), {"quality": int, "max_loss": -1}, "from 0 up"),
        ((nn.ReLU(),), {}, "Pass a function that uses the model"),
        ((int, nn.ReLU()), {"budget": 0}, "budget must be"),
        ((int, torch.compile(nn.ReLU())), {}, "is compiled"),
    ],
)
def test_bad_arguments(arguments, options, cause):
    with pytest.raises(dl.DlprofError, match=cause):
        dl.optimize(*arguments, **options)
