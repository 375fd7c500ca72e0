"""The user's score counts only if the engine that is on trial answered its calls."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.judge import _Scored
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import survey


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*stays in float32")
@pytest.mark.parametrize(
    ("name", "takes_other_calls"),
    [("openvino_int8", False), ("onnxruntime_int8", False), ("openvino_int8_weights", True)],
)
def test_a_score_that_goes_around_the_engine_is_no_score(engine, name, takes_other_calls):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3)).eval()
    images, remedy = torch.randn(4, 3, 16, 16), REMEDIES[name]
    seen = survey(subject := Subject(lambda: model(images), model, None))
    choice, expected = remedy.prepared(subject, seen, remedy.plan(subject, seen)), model(images)

    def score(quality):
        with _Scored(SimpleNamespace(restore=lambda: (quality, model)), [[choice]]) as scored:
            return scored.score()

    assert score(lambda: (model(images) - expected).norm()) > 1e-3
    by_keyword = score(lambda: (model(input=images) - expected).norm())
    assert by_keyword > 1e-3 if takes_other_calls else by_keyword is None
