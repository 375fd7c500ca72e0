"""Engines in dl.optimize, and what can be done with its result."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.engines.libraries import library
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import survey
from dlprof_jupyter.views.blocks import Chart, ViewOptions
from dlprof_jupyter.views.optimization import optimization

from support.text_models import encoder, tokens, writer

pytestmark = [pytest.mark.slow, pytest.mark.engines]


def operators_of(run):
    with dl.record() as recording:
        run()
    return set(recording.profile.ops["name"])


def engine_rows(run):
    return {name for name in operators_of(run) if name.startswith("onnxruntime::")}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """A model so small that Python is most of its time, so an engine wins on any machine."""
    model, batch = encoder(), tokens(9, 7)
    step = torch.no_grad()(lambda: model(**batch))
    result = dl.optimize(step, model, only=["onnxruntime"], budget=200)
    assert result.remedies == ("onnxruntime",), result
    return model, step, result, result.save(tmp_path_factory.mktemp("saved") / "plan ü")


def test_the_result_and_its_code_put_the_engine_to_work(found):
    model, step, result, _ = found
    expected = step()
    assert not engine_rows(step) and result.difference < 1e-4
    result.apply()
    assert "aten::linear" not in operators_of(step)
    assert_close(step().logits, expected.logits)
    assert engine_rows(step)
    result.undo()
    exec(result.code, names := {"model": model})
    step()
    assert engine_rows(step)
    names["undo"]()
    assert not engine_rows(step)


def test_a_saved_plan_needs_no_cache_and_refuses_other_weights(found, tmp_path, monkeypatch):
    folder = shutil.copytree(found[3], tmp_path / "moved")
    monkeypatch.setenv("DLPROF_CACHE", str(tmp_path / "empty"))
    model, batch = encoder().requires_grad_(False), tokens(4, 30, 11)
    undo = dl.apply_remedies(model=model, saved=folder)
    assert_close(model(**batch).logits, encoder()(**batch).logits)
    assert engine_rows(lambda: model(**batch)) and not (tmp_path / "empty" / "exports-1").exists()
    undo()
    model.classifier.bias[0] += 1e-3
    with pytest.raises(dl.DlprofError, match="other weights"):
        dl.apply_remedies(model=model, saved=folder)


def test_the_saved_file_runs_without_us(found):
    (file,) = found[3].glob("*/model.onnx")
    batch, session = tokens(5, 6, 7), library("onnxruntime").InferenceSession(file)
    (logits,) = session.run(["logits"], {name: one.numpy() for name, one in batch.items()})
    assert_close(torch.from_numpy(logits), found[0](**batch).logits.detach())
    assert __file__.encode() not in file.read_bytes() and b"site-packages" not in file.read_bytes()


def test_saving_again_keeps_the_users_files(found, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    names = [sorted(one.name for one in found[2].save(tmp_path).iterdir()) for _ in range(2)]
    assert names[0] == names[1] and (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(dl.DlprofError, match="could not be saved"):
        found[2].save(tmp_path / "notes.txt")


_RULES = re.compile(r'"outputs":\s*\[\s*\[')


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda plan: plan.unlink(), "holds no plan"),
        (lambda plan: plan.write_text(plan.read_text()[:200]), "is damaged"),
        (lambda plan: plan.write_text(_RULES.sub(r'\g<0>"a.b",', plan.read_text())), "arithmetic"),
        (lambda plan: plan.write_text(json.dumps({"format": 99})), "newer"),
        (lambda plan: shutil.rmtree(next(plan.parent.glob("onnx*"))), "is missing"),
    ],
)
def test_a_damaged_folder_is_explained(found, tmp_path, damage, words):
    damage(shutil.copytree(found[3], tmp_path / "plan") / "dlprof-plan.json")
    with pytest.raises(dl.DlprofError, match=words):
        dl.apply_remedies(model=encoder(), saved=tmp_path / "plan")


def test_serving_is_tuned_on_the_engine(found):
    model, step, result, _ = found

    def checked():
        step()
        (handler,) = model._compiled_call_impl.by_kind.values()
        assert handler.options["onnxruntime"].answers

    result.apply()
    try:
        assert len(dl.tune(checked, objective="p50", budget=25).trials)
    finally:
        result.undo()


def test_decoding_is_found_behind_generate_and_judged_by_its_logits():
    model, prompt = writer(), tokens(6)

    def job():
        return model.generate(**prompt, min_new_tokens=60, max_new_tokens=60)

    only = ["onnxruntime_int8_weights"]
    result = dl.optimize(job, model, only=only, allow=["int8"], budget=250)
    (row,) = result.trials.query("outcome == 'kept'").itertuples()
    assert row.measure == "rise in perplexity" and 0 < row.loss < 0.01
    blocks = optimization(result._report, ViewOptions())
    charts = {one.title: one.plot for one in blocks if isinstance(one, Chart)}
    assert charts["Speed against quality"].as_figure().xaxis.ticker.min_interval < 100 * row.loss
    assert "rise in perplexity" in str(result)


class Spiky(nn.Sequential):
    """One input of its third layer is so large that int8 with one scale would lose the others."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(*(nn.Linear(64, 64) for _ in range(6)))
        self.requires_grad_(False).eval()
        self[1].bias[0], self[2].weight[:, 0] = 500, 0


@pytest.mark.parametrize("name", ["onnxruntime_int8", "openvino_int8"])
def test_the_layer_that_int8_harms_stays_in_float(name):
    model, rows, remedy = Spiky(), torch.randn(64, 64), REMEDIES[name]
    subject = Subject(lambda: model(rows), model, None)
    seen, expected, errors = survey(subject), model(rows), []
    settings = remedy.plan(subject, seen)
    careful = remedy.more_careful(subject, seen, settings, excess=5)
    assert careful["in_float"] == ["2"]
    for one in (settings, careful):
        with remedy.prepared(subject, seen, one).apply_to(subject):
            errors.append(float((model(rows) - expected).norm() / expected.norm()))
            assert remedy.has_acted(subject)
    assert 0 < errors[1] < errors[0] / 3


@pytest.mark.parametrize("name", ["onnxruntime_int8", "openvino_int8"])
def test_convolutions_are_calibrated(name):
    torch.manual_seed(0)
    layers = (nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3))
    model = nn.Sequential(*layers).eval()
    images, remedy = torch.randn(4, 3, 16, 16), REMEDIES[name]
    subject = Subject(torch.no_grad()(lambda: model(images)), model, None)
    seen, expected = survey(subject), subject.step()
    with (choice := remedy.prepared(subject, seen, remedy.plan(subject, seen))).apply_to(subject):
        assert 1e-3 < (subject.step() - expected).norm() / expected.norm() < 0.05
    folder = Path(choice.artifact.made[0].programs[0].folder)
    (graph,) = (one for one in folder.iterdir() if one.suffix in (".onnx", ".xml"))
    assert b"BatchNormalization" not in graph.read_bytes()


@pytest.mark.parametrize("name", ["onnxruntime_int8", "openvino_int8"])
def test_sums_of_large_int8_products_do_not_saturate(name):
    """Without VNNI, two products of full 8-bit numbers do not fit the 16 bits that hold them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3)).eval()
    for weight in model.requires_grad_(False).parameters():
        weight.uniform_(0.9, 1)
    images, remedy = torch.rand(4, 16, 16, 16), REMEDIES[name]
    seen, expected = survey(subject := Subject(lambda: model(images), model, None)), model(images)
    with remedy.prepared(subject, seen, remedy.plan(subject, seen)).apply_to(subject):
        assert_close(model(images), expected, rtol=0.02, atol=0)
        assert remedy.has_acted(subject)


def test_each_engine_keeps_the_calls_that_the_other_does_not_take():
    model = nn.ModuleDict({name: nn.Sequential(nn.Linear(4, 4)) for name in "ab"}).eval()
    step = torch.no_grad()(lambda: [one(torch.ones(2, 4)) for one in model.values()])
    seen = survey(subject := Subject(step, model, None))
    first, second, layers = (REMEDIES[name] for name in ("onnxruntime", "openvino", "prepack"))
    both = first.prepared(subject, seen, ["a(input)"])
    both = first.choice(
        both.artifact._replace(
            made=[*both.artifact.made, *first.prepared(subject, seen, ["b(input)"]).artifact.made]
        )
    )
    one = second.prepared(subject, seen, ["b(input)"])
    assert second.leaves_of(both, one.artifact).settings == ["a(input)"]
    assert first.leaves_of(one, both.artifact) is None
    packed = layers.prepared(subject, seen, ["a.0"])
    assert second.leaves_of(packed, one.artifact) is packed
    assert second.leaves_of(packed, one.artifact._replace(has_all_calls=True)) is None


@pytest.mark.parametrize("trains", [False, True])
def test_linear_layers_stay_in_onednn_under_the_compiler(trains):
    model, twin, batch = writer("gpt2"), writer("gpt2"), tokens(9, 9)
    undo = dl.apply_remedies(model=model, onednn_linear=True, compile="with_autograd")

    def run(one):
        with torch.set_grad_enabled(trains):
            logits = one(**batch, use_cache=False).logits
            return logits, trains and torch.autograd.grad(
                logits.square().mean(), [*one.transformer.parameters()]
            )

    try:
        assert_close(run(model), run(twin), rtol=1e-3, atol=1e-4)
        with dl.record() as recording:
            run(model)
    finally:
        undo()
    ops = recording.profile.ops
    # Four in each block, and the head; in training, two more products for each.
    assert ops.calls[ops.name == "mkldnn::_linear_pointwise"].sum() == 9 * (3 if trains else 1)
