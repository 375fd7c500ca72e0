"""Padding, single samples and decoding, on real frameworks."""

import cloudpickle
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import dlprof_jupyter as dl
from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile

from support import texts
from support.findings import accepted, finding


@pytest.fixture(autouse=True)
def any_time_counts(monkeypatch):
    monkeypatch.setattr(PreparedProfile, "exceeds", lambda self, ms, share: ms > 0)


def profiled(cell, variables):
    """As a cell, so that the advice knows the variables."""
    variables |= {"dl": dl, "__spec__": None}
    exec(f"with dl.record() as r:\n    {cell}", variables)
    return variables["r"].profile


def test_a_pipeline_sorts_and_gives_the_same_answers():
    clf = transformers.pipeline(
        "text-classification", texts.classifier(), tokenizer=texts.tokenizer()
    )
    cell, variables = "answers = clf(texts, batch_size=4)", {"clf": clf, "texts": texts.texts()}
    before = profiled(cell, variables)
    (feed,), expected = before.stats.feeds, variables["answers"]
    assert (feed.tokens, feed.computed) == (sum(texts.LENGTHS) + 32, 4 * (32 + 30 + 28 + 26))
    assert feed.when_sorted == 4 * (32 + 8 + 6 + 4)
    found = finding(before, "padding")
    assert "61% of the 464 tokens" in found.evidence
    for _ in range(2):
        exec(found.code, variables)
    after = profiled(cell, variables)
    assert after.stats.feeds[0].computed == feed.when_sorted and not finding(after, "padding")
    for answers in (variables["answers"], cloudpickle.loads(cloudpickle.dumps(clf))(texts.texts())):
        assert [one["score"] for one in answers] == pytest.approx(
            [one["score"] for one in expected], abs=1e-4
        )
    assert clf("w1 w2") == clf(["w1 w2"]) and isinstance(
        clf, transformers.TextClassificationPipeline
    )


@pytest.mark.slow
def test_trainer_groups_by_length(tmp_path):
    tokenizer = texts.tokenizer()
    rows = [{**tokenizer(text), "labels": 0} for text in texts.texts() * 8]
    options = {"num_train_epochs": 1, "save_strategy": "no", "report_to": [], "use_cpu": True}
    trainer = transformers.Trainer(
        texts.classifier(),
        transformers.TrainingArguments(str(tmp_path), **options),
        transformers.DataCollatorWithPadding(tokenizer),
        rows,
    )
    before = profiled("fitter.train()", variables := {"fitter": trainer})
    accepted(finding(before, "padding"), fitter=trainer)
    after = profiled("fitter.train()", variables)
    assert after.stats.feeds[0].computed < 0.6 * before.stats.feeds[0].computed
    assert after.stats.feeds[0].tokens == before.stats.feeds[0].tokens


def test_a_loader_gets_a_sampler_that_keeps_every_sample():
    rows = [torch.ones(length, dtype=torch.long) for length in texts.LENGTHS * 6]
    model = nn.Embedding(2, 4, padding_idx=0)

    def train(**options):
        pad = lambda some: nn.utils.rnn.pad_sequence(some, batch_first=True)  # noqa: E731
        with dl.record() as recording:
            for batch in DataLoader(rows, collate_fn=pad, **options):
                model(batch).sum().backward()
        return recording.profile

    before = train(batch_size=8)
    sampler = accepted(finding(before, "padding"))["LikeLengths"](list(map(len, rows)), 8)
    assert sorted(n for batch in sampler for n in batch) == list(range(96)) and len(sampler) == 12
    assert train(batch_sampler=sampler).stats.feeds[0].computed == before.stats.feeds[0].when_sorted


@pytest.mark.parametrize(("padding", "said"), [("max_length", True), (True, False)])
def test_padding_to_a_fixed_length_is_named(padding, said):
    model, tokenizer = texts.classifier(), texts.tokenizer()
    with dl.record() as recording, torch.no_grad():
        for _ in range(4):
            model(
                **tokenizer(
                    texts.texts([5, 6]),
                    padding=padding,
                    max_length=64,
                    truncation=True,
                    return_tensors="pt",
                )
            )
    found = finding(recording.profile, "padding")
    assert "max_length" in found.code if said else found is None


@pytest.mark.parametrize(
    ("rows", "trains", "fires"), [(1, False, True), (8, False, False), (1, True, False)]
)
def test_single_samples(rows, trains, fires):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    with dl.record() as recording, torch.set_grad_enabled(trains):
        for _ in range(30):
            made = model(torch.ones(rows, 64))
            made.sum().backward() if trains else None
    assert bool(finding(recording.profile, "batch_size")) == fires


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.slow
def test_a_cache_that_is_off(use_cache):
    model = texts.llama()
    with dl.record() as recording:
        model.generate(**texts.prompt(length=30), max_new_tokens=20, use_cache=use_cache)
    assert bool(finding(recording.profile, "cache_off")) != use_cache
    assert not finding(recording.profile, "batch_size")
