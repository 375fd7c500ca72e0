"""Samples and tokens are counted, and generation is split into its stages."""

import time

import pytest
import torch
from torch import nn

import dlprof_jupyter as dl
from dlprof_jupyter.analysis.generation import decoding_products
from dlprof_jupyter.capture import token_log
from dlprof_jupyter.torch_compat.peeking import peek
from dlprof_jupyter.views.blocks import Table, ViewOptions
from dlprof_jupyter.views.catalogue import build, views_of

from support import texts

PADDED = torch.tensor([[5, 6, 7, 8], [5, 0, 0, 0], [5, 6, 0, 0]])


def recorded(run, **options):
    with dl.record(**options) as recording:
        run()
    return recording.profile


def generated(model, times=2, rows=1, tokens=5, **options):
    def run():
        for _ in range(times):
            lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
            model.generate(**texts.prompt(rows), suppress_tokens=[0], **lengths, **options)

    return recorded(run, full=True)


class Masked(nn.Module):
    def __init__(self, padding_idx=None):
        super().__init__()
        self.table = nn.Embedding(10, 4, padding_idx)

    def forward(self, input_ids, attention_mask=None, src_key_padding_mask=None):
        return self.table(input_ids).sum()


@pytest.mark.parametrize(
    ("model", "call", "expected"),
    [
        (Masked(), lambda m: m(PADDED, PADDED != 0), (7, 5)),
        (Masked(), lambda m: m(input_ids=PADDED, attention_mask=PADDED.sign()), (7, 5)),
        (Masked(), lambda m: m(PADDED.flip(1), PADDED.flip(1).sign().float()), (7, 5)),
        (Masked(), lambda m: m(PADDED, src_key_padding_mask=PADDED == 0), (7, 5)),
        (Masked(), lambda m: m(PADDED, torch.ones(1, 4).expand(3, 4)), (12, 0)),
        (Masked(), lambda m: m(PADDED), (12, 0)),
        (Masked(0), lambda m: m(PADDED), (7, 5)),
        (Masked(6), lambda m: m(PADDED), (12, 0)),
        (nn.Embedding(10, 4, 0), lambda m: m(PADDED.T.contiguous().T), (7, 5)),
    ],
)
def test_real_and_padded_tokens(model, call, expected):
    steps = recorded(lambda: [call(model) for _ in range(3)]).steps
    assert list(zip(steps["tokens"], steps["padding"], strict=True)) == [expected] * 3


def test_categories_and_pixels_are_no_tokens():
    for model, inputs in ((nn.Embedding(10, 4), PADDED), (nn.Linear(4, 4), PADDED.float())):
        profile = recorded(lambda: [model(inputs) for _ in range(3)])  # noqa: B023
        assert profile.steps["tokens"].isna().all() and profile.stats.tokens_per_s is None
        assert profile.stats.samples_per_s > 0


def test_micro_batches_add_up_and_a_teacher_does_not():
    student, teacher = Masked(0), Masked(0)
    optimizer = torch.optim.SGD(student.parameters())

    def run():
        for _ in range(4):
            for _ in range(2):
                with torch.no_grad():
                    target = teacher(PADDED)
                (student(PADDED) - target).backward()
            optimizer.step()

    assert recorded(run).steps["tokens"].tolist() == [14] * 4


def test_counting_runs_no_operator_and_leaves_the_tensor_be():
    mask = PADDED.sign()
    assert (
        recorded(lambda: peek(mask[:, 1:]))
        .ops["name"]
        .isin(["aten::slice", "aten::as_strided"])
        .all()
    )
    assert peek(mask[:, 1:]).tolist() == mask[:, 1:].tolist()
    assert mask.resize_(100).shape == (100,)


def test_the_rates_follow_from_the_steps():
    model = Masked(0)
    profile = recorded(lambda: [(model(PADDED), time.sleep(0.01)) for _ in range(6)], full=True)
    stats, warm = profile.stats, profile.steps[1:]
    seconds = warm["total_ms"].sum() / (stats.slowdown or 1) / 1e3
    assert stats.samples_per_s == pytest.approx(15 / seconds)
    assert stats.tokens_per_s == pytest.approx(35 / seconds)
    assert "42% of each batch is padding" in str(profile)


@pytest.mark.parametrize("make", [texts.llama, texts.t5])
@pytest.mark.parametrize("options", [{}, {"rows": 3}, {"num_beams": 2}, {"use_cache": False}])
def test_prefill_and_decoding(make, options):
    profile, rows = generated(make(), **options), options.get("rows", 1)
    steps, found = profile.steps, profile.stats.generation
    assert steps["kind"].tolist() == ["prefill", *["decode"] * 4] * 2
    assert steps["tokens"].tolist() == [6 * rows, *[rows] * 4] * 2
    assert steps["warmup"].tolist() == [False, True, *[False] * 8]
    assert (found.calls, found.prompt_tokens, found.decoded_tokens) == (2, 12 * rows, 8 * rows)
    assert bool(found.recomputed_tokens) == ("use_cache" in options)


def test_the_first_token_and_the_rate_leave_out_what_lies_between_texts(monkeypatch):
    now = [0]
    monkeypatch.setattr("dlprof_jupyter.capture.clock.perf_counter_ns", lambda: now[0])
    monkeypatch.setattr("dlprof_jupyter.capture.tracker.perf_counter_ns", lambda: now[0])
    model = texts.llama()

    def takes_time(_, inputs):
        now[0] += 70_000_000 if inputs[0].shape[1] > 1 else 20_000_000

    model.model.embed_tokens.register_forward_pre_hook(takes_time)

    def run():
        for _ in range(3):
            model.generate(**texts.prompt(), max_new_tokens=4)
            now[0] += 900_000_000

    stats = recorded(run, full=True).stats
    assert stats.first_token_ms == pytest.approx(70, rel=0.1)
    assert stats.tokens_per_s == pytest.approx(50, rel=0.1)


def test_texts_that_have_ended_are_not_counted():
    def ends_the_first(ids, scores, **_):
        return torch.tensor([ids.shape[1] > 7, False])

    model = texts.llama()
    profile = generated(model, 1, 2, stopping_criteria=[_Stop(ends_the_first)], eos_token_id=1)
    assert profile.steps["tokens"].tolist() == [12, 2, 2, 1, 1]


class _Stop:
    eos_token_id = 1

    def __init__(self, rule):
        self.rule = rule

    def __call__(self, *args, **kwargs):
        return self.rule(*args, **kwargs)


@pytest.mark.parametrize("cached", [True, False])
def test_a_loop_of_ones_own(cached):
    model = texts.llama()

    @torch.no_grad()
    def run():
        ids, cache = texts.prompt()["input_ids"], None
        for _ in range(4):
            made = model(ids, cache=cache)
            token = made.logits[:, -1:].argmax(2)
            ids, cache = (token, made[1]) if cached else (torch.cat([ids, token], 1), None)

    profile = recorded(run)
    assert profile.steps["kind"].tolist() == ["prefill", "decode", "decode", "decode"]
    assert profile.stats.generation.recomputed_tokens == (0 if cached else 6 + 7 + 8)


def test_decoding_against_bandwidth_and_its_view(monkeypatch, tmp_path):
    monkeypatch.setattr(token_log, "_LEAST_PROBED_MS", 0)
    model, random = texts.llama(512), torch.get_rng_state
    ids = texts.prompt()
    state = random()
    profile = recorded(lambda: model.generate(**ids, max_new_tokens=6), full=True)
    assert torch.equal(state, random())
    weights = sum(one.weight.nbytes for one in model.modules() if isinstance(one, nn.Linear))
    assert decoding_products(profile)[0] == pytest.approx(weights, rel=0.01)
    found = profile.stats.generation
    assert found.weight_type == "float32" and found.read_bytes_per_s > 1e8
    assert found.weights_per_s.keys() == {"float32", "bfloat16", "float16"}

    assert "generation" in dict(views_of(profile)) and "First token" in str(profile)
    tables = [one for one in build(profile, "generation", ViewOptions()) if isinstance(one, Table)]
    products = next(row for row in tables[0].rows if row.cells[0][0] == "aten::mm")
    assert products.cells[1][0] > 0 and products.cells[2][0] > 0
    profile.save(tmp_path / "text.dlprof")
    assert dl.load(tmp_path / "text.dlprof") == profile
