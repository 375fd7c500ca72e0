"""What is learnt from a job's first steps, and the step that stands in for them."""

import copy
import time
from collections import UserDict
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dlprof_jupyter.jobs.batch_sizes import time_batch_sizes
from dlprof_jupyter.jobs.batches import Batches, Kind, representative
from dlprof_jupyter.jobs.kept_calls import KeptCall, StandInStep
from dlprof_jupyter.jobs.scouting import Scout
from dlprof_jupyter.jobs.search import outermost_models
from dlprof_jupyter.optimization.equivalence import record_step
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.torch_compat.trees import tensors_in
from dlprof_jupyter.trials.copying import snapshot_of


@contextmanager
def scouted(job, seconds=600):
    parts = []
    with snapshot_of(job, found=parts) as snapshot:
        models = outermost_models(parts)
        positions = [n for n, part in enumerate(parts) if any(part is one for one in models)]
        with Scout(snapshot, positions) as scout:
            yield scout, scout.look(seconds), parts


def stand_in(scout, seen):
    return scout.stand_in(seen.models[0].position, 600)[0].restore()


def test_each_model_is_found_with_its_optimizer():
    held = {"teacher": nn.Linear(4, 4), "student": nn.Sequential(nn.Linear(4, 4))}
    unused, optimizer = nn.Linear(1, 1), torch.optim.SGD(held["student"].parameters())

    def job():
        for batch in torch.randn(5, 3, unused.in_features * 4):
            with torch.no_grad():
                target = held["teacher"](batch)
            nn.MSELoss()(checkpoint(held["student"], batch, use_reentrant=False), target).backward()
            optimizer.step()

    with scouted(job) as (_, seen, parts):
        found = {parts[one.position]: one for one in seen.models}
    assert found.keys() == set(held.values()) and seen.has_ended
    assert [one.rounds for one in seen.models] == [5, 5]
    assert [parts[n] for n in found[held["student"]].optimizers] == [optimizer]
    assert not found[held["teacher"]].optimizers and held["student"][0].weight.grad is None


def test_an_endless_job_is_stopped_even_if_it_catches_errors():
    model = nn.Linear(2, 2)

    def job():
        while True:
            try:
                model(torch.ones(2))
            except Exception:
                continue

    with scouted(job, seconds=0) as (_, seen, _):
        assert not seen.has_ended and seen.share_done is None and len(seen.spans) == 2


class WithOwnLoss(nn.Linear):
    def forward(self, inputs):
        logits = super().forward(inputs)
        return {"loss": logits.square().mean(), "logits": logits}


def test_the_stand_in_gives_the_gradients_of_the_jobs_own_loss():
    model, batch = WithOwnLoss(4, 3), torch.randn(5, 4)
    call = KeptCall(model, (batch,), {})
    outputs = call.make_first(model, (batch,), {})
    (2 * outputs["loss"] + outputs["logits"].sin().sum()).backward()
    expected = model.weight.grad.clone()
    batch.zero_()
    StandInStep(model, [[call]], [])()
    torch.testing.assert_close(model.weight.grad, expected)


def test_the_stand_in_does_not_drive_the_weights_away():
    model, batch = nn.Linear(4, 3), torch.randn(5, 4)
    call, before = KeptCall(model, (batch,), {}), copy.deepcopy(model)
    call.make_first(model, (batch,), {}).sum().backward()
    step = StandInStep(model, [[call]], [torch.optim.SGD(model.parameters(), lr=1)])
    for _ in range(60):
        step()
    torch.testing.assert_close(model.weight, before.weight, atol=1e-4, rtol=0)


def test_batches_are_chosen_by_their_share_of_the_time():
    def batches(seconds, count):
        return Batches([KeptCall(nn.ReLU(), (), {})], [seconds] * count)

    small, large, rare = batches(0.1, 100), batches(0.4, 25), batches(0.5, 1)
    kinds = {
        Kind(False, False, "", False, size): one for size, one in enumerate((small, large, rare))
    }

    def counts(seconds):
        chosen = representative(kinds, seconds)
        return [sum(one is kind for one in chosen) for kind in (small, large, rare)]

    assert counts(10) == [8, 2, 0] and counts(0.9) == [4, 1, 0] and counts(0.01) == [0, 1, 0]
    kinds = {Kind(False, False, "encoder", False, 9): large, Kind(False, False, "", True, 1): small}
    assert counts(0.01) == [4, 1, 0]


@pytest.fixture
def language_model():
    import transformers

    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, **ids)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.slow
def test_a_cache_of_generate_is_as_it_was_for_each_call(language_model):
    model, prompt = language_model.eval(), torch.randint(1, 64, (1, 8))

    def job():
        model.generate(prompt, max_new_tokens=20, min_new_tokens=20, do_sample=False)

    with scouted(job) as (scout, seen, _):
        step, *_ = stand_in(scout, seen)
    assert seen.models[0].rounds == 20
    for (first,), (again,) in zip(step(), step(), strict=True):
        assert torch.equal(first.logits, again.logits)
        assert first.past_key_values.get_seq_length() == again.past_key_values.get_seq_length()


@pytest.mark.slow
def test_a_trainer_tells_how_far_it_is(language_model, tmp_path):
    import transformers

    settings = transformers.TrainingArguments(tmp_path, max_steps=50, use_cpu=True, report_to=[])
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1, 64, (16, 8))]
    trainer = transformers.Trainer(language_model, settings, train_dataset=rows)
    with scouted(trainer.train, seconds=0) as (scout, seen, _):
        step, model, optimizer = stand_in(scout, seen)
    assert seen.share_done == 2 / 50 and seen.models[0].optimizers == [None]
    before = model.lm_head.weight.clone()
    step()
    assert isinstance(optimizer, torch.optim.AdamW) and not torch.equal(
        before, model.lm_head.weight
    )


@pytest.mark.slow
def test_lightning_goes_around_the_models_own_call():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

        def training_step(self, batch):
            return self.head(self.body(batch)).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module, loader = Classifier(), torch.utils.data.DataLoader(torch.randn(20, 4), 2)

    def job():
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(module, loader)

    with scouted(job, seconds=0) as (scout, seen, _):
        step, model, _ = stand_in(scout, seen)
    assert [place.path for place in seen.places] == ["body", "head"] and seen.share_done == 1 / 20
    step()
    assert all(one.grad.any() for one in model.parameters())


def test_other_batch_sizes_are_timed_for_inference_only():
    class Waits(nn.Linear):
        def forward(self, inputs):
            time.sleep(0.004 * max(1, len(inputs) / 4) ** 2)
            return super().forward(inputs)

    model = Waits(4, 4).eval()
    with torch.no_grad():
        call = KeptCall(model, (torch.ones(1, 4),), {})
    sizes = time_batch_sizes([call], 1)
    assert (sizes.now, sizes.best) == (1, 4) and max(sizes.samples_per_s) < 256
    assert time_batch_sizes([KeptCall(model.train(), (torch.ones(1, 4),), {})], 1) is None


@dataclass(frozen=True)
class Answer:
    scores: torch.Tensor


@pytest.mark.parametrize(
    "wrap", [Answer, lambda x: UserDict(scores=x), lambda x: [SimpleNamespace(scores=x)]]
)
def test_outputs_are_found_in_containers_that_torch_does_not_know(wrap):
    class Wraps(nn.Linear):
        def forward(self, inputs):
            return wrap(super().forward(inputs))

    model = Wraps(4, 2)
    call = KeptCall(model, (torch.ones(3, 4),), {})
    (scores,) = tensors_in(outputs := call.make_first(model, (torch.ones(3, 4),), {}))
    assert type(outputs) is type(wrap(scores))
    (2 * scores).sum().backward()
    expected = model.weight.grad.clone()
    record = record_step(Subject(StandInStep(model, [[call]], []), model, None))
    assert torch.equal(model.weight.grad, expected)
    assert any(kind == "output" and "scores" in name for kind, name in record)
