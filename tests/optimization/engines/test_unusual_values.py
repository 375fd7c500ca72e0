"""Values on which an engine, left to itself, would quietly give something else than torch."""

import os
import time

import pytest
import torch
from torch import nn, tensor
from torch.nn import functional
from torch.testing import assert_close

from dlprof_jupyter.optimization.engines import store

from support.text_models import encoder, tokens, writer

pytestmark = pytest.mark.filterwarnings("ignore::dlprof_jupyter.base.errors.DlprofWarning")


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


FLOATS, INTEGERS = tensor([[1.0, 2], [3, 4]]), tensor([[1, 2], [3, 4]])
CASES = {
    "remainder": (lambda ids: ids % 1000, INTEGERS, INTEGERS + 123_456_789),
    "large sums": (lambda ids: ids * 3 + 1, INTEGERS, INTEGERS + 123_456_789),
    "beyond 32 bits": (lambda ids: (ids == 2).float(), INTEGERS, INTEGERS + 2**32),
    "float64": (lambda times: times - times.flip(1), FLOATS.double(), FLOATS.double() + 1.7e9),
    "wrapping": (lambda pixels: pixels - 2, INTEGERS.byte() + 9, INTEGERS.byte()),
    "log of a sigmoid": (lambda rows: rows.sigmoid().log(), FLOATS, -9 * FLOATS),
    "log-sigmoid": (functional.logsigmoid, FLOATS, -9 * FLOATS),
    "NaN inside": (lambda rows: (rows / rows.norm()).relu().amax(1), FLOATS, 0 * FLOATS),
    "branch for one": (
        lambda rows: rows.abs() if len(rows) == 1 else rows * 1,
        FLOATS,
        -FLOATS[:1],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("case", CASES)
def test_the_result_is_torchs(engine, name, case):
    function, usual, unusual = CASES[case]
    model = engine.on(Formula(function), name)
    for given in (usual, usual, usual[:1], unusual):
        assert_close(model(given), function(given), equal_nan=True)


@pytest.mark.slow
def test_the_order_of_keywords_counts_where_code_can_see_it(engine):
    model = engine.on(Formula(lambda **parts: torch.cat([*parts.values()])))
    for parts in ({"a": FLOATS, "b": -FLOATS}, {"b": -FLOATS, "a": FLOATS}) * 2:
        assert_close(model(**parts), torch.cat([*parts.values()]))
    assert engine.answers == 4


@pytest.mark.slow
def test_torchs_encoder_still_zeroes_padded_tokens(engine):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, rows = engine.on(nn.TransformerEncoder(layer, 1).eval()), torch.randn(2, 5, 16)
    for length in (5, 5, 3):
        padded = torch.arange(5) >= tensor([[5], [length]])
        assert not model(rows, src_key_padding_mask=padded)[padded].any()


@pytest.mark.slow
def test_padding_stays_for_a_model_that_counts_from_the_end(engine):
    def recent(ids, mask):
        is_recent = torch.arange(ids.shape[1]) >= ids.shape[1] - 16
        return (ids.float() * mask * is_recent).sum(1)

    class Model(nn.Module):
        def forward(self, input_ids, attention_mask):
            return recent(input_ids, attention_mask)

    model = engine.on(Model().eval())
    for batch in (tokens(9, 9), tokens(90, 5, 5, 5)):
        assert_close(model(**batch), recent(*batch.values()))
    assert engine.answers == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_distant_positions_fall_into_the_same_buckets(engine, name):
    model, twin = engine.on(writer("t5").encoder, name), writer("t5").encoder
    for batch in (tokens(9, 7), tokens(200, 140)):
        assert_close(model(**batch)[0], twin(**batch)[0], rtol=1e-3, atol=1e-3)
    assert engine.answers == 2


@pytest.mark.slow
def test_a_wrong_index_does_not_end_compiled_code(engine):
    model, batch = engine.on(encoder(), "inductor"), tokens(90, 90, 90)
    assert_close(model(**batch).logits, encoder()(**batch).logits, rtol=1e-4, atol=1e-4)
    batch["input_ids"][2, 50] = 10**6
    with pytest.raises(IndexError):
        model(**batch)
    assert engine.answers == 1


def test_making_room_deletes_only_old_exports(monkeypatch, tmp_path):
    monkeypatch.setenv("DLPROF_CACHE", str(tmp_path))
    monkeypatch.setattr(store, "_MOST_BYTES", 0)
    for name in ("a" * 24, "b" * 24, "mine"):
        store.stored(name, lambda _: True)
    for name in ("a" * 24, "mine"):
        os.utime(store.folder_for(name), (0, time.time() - 1e5))
    store.stored("c" * 24, lambda _: True)
    assert sorted(one.name[0] for one in store.folder_for("").iterdir()) == ["b", "c", "m"]
