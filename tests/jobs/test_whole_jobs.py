"""`dl.optimize` on whole jobs, in real workers. Sleeps that a remedy ends decide every race."""

import itertools
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.changes import remedies_on
from dlprof_jupyter.torch_compat.optimizers import replaced_gathering

pytestmark = pytest.mark.slow


class Planted(nn.Sequential):
    def __init__(self, cure):
        super().__init__(
            nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(256, 256)
        )
        self.cure = cure

    def forward(self, images):
        is_cured = self.cure in remedies_on(self)
        time.sleep(0.005 if is_cured else 0.05)
        return super().forward(images) * (2 if is_cured and len(images) == 7 else 1)


def test_two_models_are_each_handled_and_nothing_is_touched(tmp_path):
    clf, other = SimpleNamespace(model=Planted("channels_last")), Planted("prepack")
    done, log = [], tmp_path / "log"

    @torch.no_grad()
    def job():
        for size in range(8, 18):
            images = torch.randn(2, 3, size, size)
            done.append(clf.model(images) + other(images))
        log.write_text("finished")

    cell = {"dl": dl, "job": job, "clf": clf, "other": other}
    exec("result = dl.optimize(job, only=['channels_last', 'prepack'])", cell)
    result = cell["result"]
    assert not done and not log.exists() and not psutil.Process().children()
    assert "The whole job: about" in repr(result) and result.interval[0] > 1
    assert result.difference < 1e-4 and set(result.trials["model"]) == {"clf.model", "other"}
    assert not remedies_on(other)
    exec(result.code, cell)
    assert "channels_last" in remedies_on(clf.model) and "prepack" in remedies_on(other)
    assert "['']" not in result.code


def test_an_endless_job_that_was_passed_as_a_step():
    model = nn.Linear(4, 4)

    def job():
        optimizer = torch.optim.Adam(model.parameters())
        model.is_fused = lambda: bool(replaced_gathering(optimizer))
        for _ in itertools.count():
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
            time.sleep(0.001 if model.is_fused() else 0.02)

    # Only the job sleeps, so the stand-in sees the real gain of fusing many tensors.
    model.extra = nn.ParameterList(torch.ones(2) for _ in range(200))
    model.register_forward_hook(lambda own, _, out: out + torch.stack([*own.extra]).sum())
    result = dl.optimize(job, model, only=["fused_optimizer"], budget=45)
    assert "Its length is not known" in repr(result) and result.remedies == ("fused_optimizer",)

    result.apply()
    ours, unrelated = (torch.optim.Adam(one.parameters()) for one in (model, nn.Linear(1, 1)))
    ours.step(), unrelated.step()
    assert replaced_gathering(ours) and not replaced_gathering(unrelated)
    result.undo()
    assert not replaced_gathering(ours)


def test_a_remedy_that_is_wrong_only_on_a_rare_batch_is_refused():
    model = Planted("channels_last")

    @torch.no_grad()
    def job():
        for rows in [2] * 12 + [7]:
            model(torch.ones(rows, 3, 8, 8))

    result = dl.optimize(job, only=["channels_last"])
    assert list(result.trials["outcome"]) == ["kept", "not confirmed"]
    assert "outputs differ" in result.trials["detail"].iloc[-1] and not result.remedies


def test_quality_decides_in_place_of_the_tolerance():
    model, images = Planted("int8").eval(), torch.randn(7, 3, 8, 8)
    step = torch.no_grad()(lambda: model(images))

    def quality(model):
        return 0.85 if "int8" in remedies_on(model) else 0.9

    options = {"only": ["int8"], "allow": ["int8"], "quality": quality}
    refused = dl.optimize(step, model, **options)
    assert "quality falls from 0.9 to 0.85" in repr(refused) and not refused.remedies
    # The outputs are doubled, which no tolerance would pass.
    kept = dl.optimize(step, max_loss=0.05, **options)
    assert kept.remedies == ("int8",) and "Quality went from 0.9 to 0.85" in repr(kept)
    assert kept.difference == pytest.approx(float(step().abs().max()), rel=0.1)


def test_a_job_that_makes_its_own_model_is_told_so():
    with pytest.raises(dl.DlprofError, match="If it makes or loads its model"):
        dl.optimize(lambda: nn.Linear(2, 2)(torch.ones(2)))


def test_a_trainer_that_was_made_and_run_beforehand(tmp_path):
    import transformers

    from support import texts

    tokenizer = texts.tokenizer()
    rows = [{**tokenizer(text), "labels": 0} for text in texts.texts()]
    settings = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    pad = transformers.DataCollatorWithPadding(tokenizer)
    trainer = transformers.Trainer(texts.classifier(), settings, pad, rows)
    trainer.train()
    result = dl.optimize(lambda: trainer.train(), only=["prepack"])
    assert result.trials["outcome"].tolist() == ["not applicable"]
