"""Decoding in ONNX Runtime, whose cache is filled in place."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import GenerationMixin

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.engines import static_cache

from support.text_models import tokens, writer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`past_key_values`")]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def written(model, prompt, count, **options):
    options |= {"min_new_tokens": count, "max_new_tokens": count, "output_logits": True}
    return model.generate(**prompt, **options, return_dict_in_generate=True)


def cache_of(outputs):
    return next(value for key, value in outputs.items() if "cache" in key or "past" in key)


def tensors_in(cache):
    return [one for row in cache for one in row[:2]]


@pytest.fixture
def copies(monkeypatch):
    """The number of rows at each copy of a cache."""
    rows, copied = [], static_cache._copied
    monkeypatch.setattr(static_cache, "_GROWS_BY", 4)
    monkeypatch.setattr(static_cache, "_copied", lambda *a: rows.append(a[1]) or copied(*a))
    return rows


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *((family, "onnxruntime") for family in ("llama", "gpt2", "t5")),
        ("llama", "onnxruntime_int8_weights"),
    ],
)
def test_the_cache_is_copied_only_to_grow_and_comes_back_ordinary(engine, copies, family, name):
    model, twin = engine.on(writer(family), name), writer(family)
    prompt = tokens(7, 5, on_left=family != "t5")
    written(model, prompt, 4)
    copies.clear()
    got, expected = (written(one, prompt, 17) for one in (model, twin))
    assert 3 <= len(copies) <= 4
    assert copies[-1] - copies[-2] == 5
    for one in tensors_in(cache_of(got)):
        assert one.is_contiguous()
        assert one.untyped_storage().nbytes() == one.nbytes
    if name == "onnxruntime":
        assert_close(got.logits, expected.logits, **CLOSE)
        assert_close(*(tensors_in(cache_of(one)) for one in (got, expected)), **CLOSE)
    else:
        assert_close(got.logits[1], expected.logits[1], rtol=0.1, atol=0.2)


def test_steps_from_the_same_cache_do_not_overwrite_each_other(engine, copies):
    prompt = tokens(6, 6)["input_ids"]

    def branches(model):
        def step(cache, token):
            ids = torch.full((2, 1), token)
            return model(ids, past_key_values=cache, use_cache=True).logits

        cache = model(prompt, use_cache=True).past_key_values
        for token in (5, 6, 7):
            step(cache, token)
        other = copy.copy(cache)
        other.layers = list(map(copy.copy, cache.layers))
        logits = [step(cache, 8), step(other, 9), step(cache, 10), step(other, 11)]
        cache.crop(-2)
        return [*logits, step(cache, 12), *tensors_in(cache), *tensors_in(other)]

    model, expected = engine.on(writer()), branches(writer())
    assert all(one.is_contiguous() for one in branches(model))
    before, copies[:] = engine.answers, []
    with static_cache._with_room_to_spare():
        assert_close(branches(model), expected, **CLOSE)
    assert len(copies) < engine.answers - before


def test_an_interrupted_generate_leaves_an_ordinary_cache(engine):
    def interrupt(ids, scores):
        if ids.shape[1] == 10:
            raise KeyboardInterrupt
        return scores

    model, prompt = engine.on(writer()), tokens(6, 6)
    cache = cache_of(written(model, prompt, 4))
    cache.crop(-4)
    with pytest.raises(KeyboardInterrupt):
        written(model, prompt, 9, past_key_values=cache, logits_processor=[interrupt])
    assert cache.get_seq_length() == 10
    assert all(one.is_contiguous() for one in tensors_in(cache))


def test_generate_in_inference_mode(engine):
    model, prompt = engine.on(writer()), tokens(6, 6)
    written(model, prompt, 4)
    before = engine.answers
    with torch.inference_mode():
        got, expected = (written(one, prompt, 9) for one in (model, writer()))
    assert engine.answers - before >= 8
    assert_close(*(tensors_in(cache_of(one)) for one in (got, expected)), **CLOSE)


def test_undoing_gives_generate_back(engine):
    model, before = writer(), GenerationMixin.generate
    undo = dl.apply_remedies(model=model, onnxruntime=True)
    written(model, tokens(6, 6), 4)
    assert GenerationMixin.generate is not before
    undo()
    assert GenerationMixin.generate is before
