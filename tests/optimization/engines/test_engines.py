"""Engines on models as users have them. What they answer is compared with an untouched twin."""

import copy
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.engines import libraries
from dlprof_jupyter.optimization.engines.engine import Loading
from dlprof_jupyter.optimization.engines.in_onnxruntime import OnnxRuntime
from dlprof_jupyter.optimization.engines.in_openvino import OpenVino
from dlprof_jupyter.optimization.engines.program import Precision
from dlprof_jupyter.optimization.engines.running import LoadedProgram
from dlprof_jupyter.optimization.remedy import RemedyGaveUp

from support.text_models import encoder, tokens, writer

pytestmark = pytest.mark.slow
BOTH = pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def block():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))


class Around(nn.Module):
    def __init__(self, then):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.then = block(), then
        self.eval()

    def forward(self, rows):
        return self.then(self, self.body(rows))


@BOTH
def test_an_encoder_keeps_its_output_type_at_sizes_that_were_not_traced(engine, name):
    model, twin = engine.on(encoder(transformers.BertModel), name), encoder(transformers.BertModel)
    batches = [tokens(*one) for one in ((9,), (9,), (30, 4, 17), (2,), (128,) * 5)]
    for batch in batches:
        got, expected = model(**batch), twin(**batch)
        assert type(got) is type(expected) and got.attentions is None
        assert_close(dict(got), dict(expected), **CLOSE)
        assert got.pooler_output is got[1]
    assert (engine.answers, len(engine.exports)) == (len(batches), 1)
    assert not engine.exports[0].programs[0].narrowed_by


@BOTH
def test_bad_input_raises_what_torch_does(engine, name):
    model = engine.on(encoder(), name)
    for _ in range(2):
        model(**tokens(9, 9))
    for wrong in (1000, -1):
        batch = tokens(9, 9)
        batch["input_ids"][1, 3] = wrong
        with pytest.raises(IndexError):
            model(**batch)
    with pytest.raises(RuntimeError):
        model(**tokens(129, 129))
    assert_close(model(**(batch := tokens(9, 0))).logits, encoder()(**batch).logits, **CLOSE)
    assert engine.answers == 2


@BOTH
def test_nan_is_not_lost_in_a_fused_activation(engine, name):
    model = engine.on(nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU()).eval(), name)
    images = torch.ones(2, 3, 4, 4)
    model(images)
    images[0, 0, 0, 0] = torch.nan
    assert model(images).isnan().sum() == 8 and engine.answers == 1


def test_padding_is_skipped_only_where_no_output_shows_it(engine, monkeypatch):
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = encoder(transformers.BertModel)

        def forward(self, input_ids, attention_mask):
            return self.inner(input_ids, attention_mask).last_hidden_state.mean(1)

    batch, shapes, at_once = tokens(100, 5, 7, 96), [], LoadedProgram._at_once

    def noted(self, inputs, fit):
        shapes.append(tuple(inputs[0].shape))
        return at_once(self, inputs, fit)

    monkeypatch.setattr(LoadedProgram, "_at_once", noted)
    for make, expected in ((encoder, [(2, 7), (2, 100)]), (lambda: Averaging().eval(), [(4, 100)])):
        model = engine.on(make())
        model(**batch)
        shapes.clear()
        assert_close(model(**batch), make()(**batch), **CLOSE)
        assert shapes == expected


def test_the_last_layer_of_a_classifier_computes_one_token(engine):
    engine.on(encoder())(**tokens(9, 9))
    onnx = libraries.library("onnx")
    file = f"{engine.exports[0].programs[0].folder}/model.onnx"
    graph = onnx.load(file, load_external_data=False).graph
    rows = {one.name: one.type.tensor_type.shape.dim for one in graph.value_info}
    products = (node for node in graph.node if node.op_type == "Gelu")
    assert [rows[node.output[0]][1].dim_value for node in products] == [0, 1]


def test_onnx_runtime_can_merge_norms_and_be_told_the_sizes(engine):
    layers = (nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU())
    engine.on(nn.Sequential(*layers).eval())(images := torch.randn(2, 16, 9, 7))
    program = engine.exports[0].programs[0]
    loading = Loading(Path(program.folder), program.interface, Precision.FULL, 1, [images.shape])
    assert OnnxRuntime().load(loading).session.get_inputs()[0].shape == [2, 16, 9, 7]
    outputs = [torch.empty(2, 16, 7, 5), torch.empty(1)]
    kinds = OnnxRuntime().operator_times(loading, [images], outputs)
    assert not {"BatchNormalization", "Relu", "Expand"} & kinds.keys()


def test_a_branch_on_a_size_is_respected(engine):
    def then(_, rows):
        return rows + 1 if len(rows) == 1 else rows * 2 if len(rows) < 6 else rows - 3

    model, twin = engine.on(Around(then)), Around(then)
    for count in (4, 5, 8, 1, 3):
        assert_close(model(rows := torch.randn(count, 64)), twin(rows), **CLOSE)
    assert engine.answers == 3


def keeps(model, rows):
    model.kept = rows
    return rows


@pytest.mark.parametrize(
    ("then", "why"),
    [
        (lambda _, rows: rows if rows.sum() > 0 else -rows, "depend on the values"),
        (lambda _, rows: rows[rows > 0], "depend on the values"),
        (keeps, "changes an attribute"),
        (lambda _, rows: print(len(rows)) or rows, "it prints"),
        (lambda _, rows: rows + random.random(), "random numbers"),
        (lambda _, rows: nn.functional.dropout(rows), "random numbers"),
        (lambda _, rows: rows.numpy(), "ndarray"),
    ],
)
def test_the_largest_parts_are_taken_where_the_whole_does_not_export(engine, then, why):
    model, twin, results = engine.on(Around(then)), Around(then), []
    model(torch.ones(3, 64))
    for one in (model, twin):
        torch.manual_seed(1), random.seed(1)
        results.append([(one(torch.randn(3, 64)), vars(one).get("kept")) for _ in range(3)])
    assert_close(*results, **CLOSE)
    (export,) = engine.exports
    assert why in export.refusals[""] and [one.path for one in export.programs] == ["body"]
    assert engine.answers == 4


def test_a_model_that_overwrites_its_input_still_does(engine):
    model = engine.on(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)).eval())
    with pytest.warns(RemedyGaveUp, match="overwrites an argument"):
        model(rows := -torch.ones(2, 4))
    assert not rows.any()


def test_inputs_and_outputs_stay_ordinary_tensors(engine):
    model, rows = engine.on(block().eval(), "openvino"), torch.randn(2, 64)
    first, kept = model(rows), model(rows).clone()
    second = model(rows + 1)
    assert torch.equal(first, kept) and engine.answers == 3
    assert len(rows.resize_(9, 64)) == len(second.resize_(9, 64)) == 9


@BOTH
def test_threads_share_an_engine(engine, name):
    model, twin = engine.on(encoder(), name), encoder()
    batches = [tokens(5 + n, 9) for n in range(40)]
    model(**batches[0])
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(torch.no_grad()(lambda batch: model(**batch).logits), batches))
    assert_close(got, [twin(**batch).logits for batch in batches], **CLOSE)


def test_an_engine_follows_the_number_of_threads(engine, monkeypatch):
    model, loads, load = engine.on(block().eval()), [], OnnxRuntime.load
    model(rows := torch.ones(2, 64))
    monkeypatch.setattr(OnnxRuntime, "load", lambda *given: loads.append(given[1]) or load(*given))
    before = torch.get_num_threads()
    for count in (before + 1, before + 1, before):
        dl.set_threads(count)
        model(rows)
    assert [one.threads for one in loads] == [before + 1, before]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_the_users_code(engine):
    model, rows = engine.on(block().eval(), "openvino"), torch.ones(2, 64)
    expected = model(rows)
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: (model(rows), engine.answers), timeout=60
    )
    ((got, answers),) = loader
    assert_close((got, answers), (expected, 1), **CLOSE)


def test_an_export_is_cached_by_its_weights(engine):
    model, rows = block().eval(), torch.ones(2, 64)
    twin, changed = copy.deepcopy(model), copy.deepcopy(model)
    changed[0].bias += 1
    expected = changed(rows)
    results = [engine.on(one)(rows) for one in (model, twin, changed)]
    assert (len(engine.exports), engine.answers) == (2, 3)
    assert_close(results[2], expected, **CLOSE)


def test_only_the_calls_in_the_settings_are_exported(engine):
    model = engine.on(encoder(), settings=["(attention_mask, input_ids)"])
    model(tokens(9)["input_ids"])
    assert not engine.exports
    model(**tokens(9))
    assert engine.answers == 1


@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "openvino"), *((one, "onnxruntime") for one in ("llama", "gpt2", "t5", "mistral"))],
)
def test_generate_gives_the_same_tokens_and_cache(engine, family, name):
    model, twin = engine.on(writer(family), name), writer(family)
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "return_dict_in_generate": True}
    options |= {"output_logits": True}
    for lengths, beams in (((7, 5), 1), ((11, 3, 4), 1), ((6, 5), 2)):
        prompt, before = tokens(*lengths, on_left=family != "t5"), engine.answers
        got, expected = (
            one.generate(**prompt, **options, num_beams=beams) for one in (model, twin)
        )
        assert torch.equal(got.sequences, expected.sequences)
        assert_close(got.logits, expected.logits, **CLOSE)
        assert engine.answers - before >= (5 if before else 4)
    caches = (
        next(value for key, value in one.items() if "cache" in key or "past" in key)
        for one in (got, expected)
    )
    assert_close(*([row[:2] for row in cache] for cache in caches), **CLOSE)


@BOTH
def test_a_model_in_bf16_stays_so(engine, name):
    model, twin = (
        engine.on(encoder(transformers.BertModel).bfloat16(), name),
        encoder(transformers.BertModel).bfloat16(),
    )
    batch = tokens(9, 6)
    assert_close(dict(model(**batch)), dict(twin(**batch)), rtol=0.1, atol=0.1)
    assert engine.answers == 1


def test_a_profile_shows_the_engine_and_its_operators(engine):
    for name, product in (("onnxruntime", "MatMul"), ("openvino", "FullyConnected")):
        model, batch = engine.on(encoder(), name), tokens(100, 100)
        model(**batch)
        with dl.record() as recording:
            for _ in range(3):
                model(**batch)
        ops = recording.profile.ops.groupby("name")[["calls", "self_ms", "total_ms"]].sum()
        whole = ops.loc[f"{name}::BertForSequenceClassification"]
        assert whole.calls == 3 and whole.self_ms < 0.1 * whole.total_ms
        assert 0 < ops.total_ms[f"{name}::{product}"] < whole.total_ms
        assert "aten::linear" not in ops.index


def test_a_missing_engine_says_what_to_install(monkeypatch):
    monkeypatch.setattr(libraries, "find_spec", lambda name: None if name == "openvino" else name)
    with pytest.raises(dl.DlprofError, match="pip install openvino"):
        dl.apply_remedies(model=block(), openvino=True)


WATCHED = """
import sys
attempts = []
outward = ("socket.connect", "socket.get", "urllib")
sys.addaudithook(lambda event, _: event.startswith(outward) and attempts.append(event))
import torch, dlprof_jupyter as dl
from dlprof_jupyter.optimization.engines.libraries import library
library("nncf")
for name in ("openvino", "onnxruntime"):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4)).eval().requires_grad_(False)
    dl.apply_remedies(model=model, **{name: True})
    model(torch.ones(2, 4))
    assert name in sys.modules
assert not attempts and "openvino_telemetry" not in sys.modules, attempts
"""


def test_exporting_in_a_worker_starts_no_telemetry(tmp_path):
    """Both senders first write an identifier into the home folder."""
    (home := tmp_path / "home").mkdir()
    kept = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    variables = {**kept, "HOME": str(home), "DLPROF_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-W", "error::UserWarning:dlprof_jupyter", "-c", WATCHED]
    subprocess.run(command, env=variables, check=True)
    assert [file for file in home.rglob("*") if file.is_file()] == []


def test_an_error_in_openvino_on_one_thread_is_not_lost(engine):
    model, rows = engine.on(block().eval(), "openvino"), torch.ones(2, 64)
    expected, (program,) = model(rows), engine.exports[0].programs
    loading = Loading(Path(program.folder), program.interface, Precision.FULL, threads=1)
    session, faults = OpenVino().load(loading), torch.ones(1)
    with pytest.raises(RuntimeError):
        session.bound([rows], [torch.empty(1, 64), faults])()
    session.bound([rows], [output := torch.empty(2, 64), faults])()
    assert_close(output, expected)
