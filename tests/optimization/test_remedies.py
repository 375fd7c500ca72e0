"""Each remedy in this process: same results, a clean undo, and checkpoints that load both ways."""

import inspect
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import dlprof_jupyter as dl
from dlprof_jupyter.optimization import equivalence
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.changes import handler_of
from dlprof_jupyter.optimization.code import code_for
from dlprof_jupyter.optimization.equivalence import EXACT, LOW_PRECISION, record_steps
from dlprof_jupyter.optimization.layers.convolution import Convolution
from dlprof_jupyter.optimization.layers.linear import Linear
from dlprof_jupyter.optimization.layers.winograd import winograd_conv2d
from dlprof_jupyter.optimization.remedy import NotApplicable
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import survey
from dlprof_jupyter.torch_compat.module_calls import replaced_call

CHAINS = [("0", "1", "2"), ("3", "4", "5"), ("7", "8")]
FOR_TRAINING = {
    "fused_optimizer": "fused",
    "channels_last": True,
    "winograd": {"7": {126: 4}},
    "fold_norm": CHAINS,
    "onednn_linear": ["11"],
}
FOR_INFERENCE = {
    "fold_norm": CHAINS,
    "prepack": ["0", "3", "6", "7", "11"],
    "fuse_depthwise": [("3", "6", 4)],
}


def planned(name, subject):
    return REMEDIES[name].plan(subject, survey(subject))


def departure(build, tolerance=EXACT, **remedies):
    reference, subject = record_steps(build()), build()
    dl.apply_remedies(*subject, **remedies)
    return equivalence.difference(reference, record_steps(subject), tolerance)


def operators_of(step):
    with torch.profiler.profile() as profiler:
        step()
    return {event.name for event in profiler.events()}


@pytest.mark.parametrize("names", [*([name] for name in FOR_TRAINING), list(FOR_TRAINING)])
def test_training_gives_the_same_results(training, names):
    assert departure(training, **{name: FOR_TRAINING[name] for name in names}) is None


@pytest.mark.parametrize("names", [["fold_norm"], ["prepack"], list(FOR_INFERENCE)])
def test_inference_gives_the_same_results(inference, names):
    assert departure(inference, **{name: FOR_INFERENCE[name] for name in names}) is None


def test_a_departure_that_shows_only_after_the_first_step_is_noticed(training):
    reference = record_steps(training(partial(torch.optim.SGD, momentum=0.9)))
    other = record_steps(training(partial(torch.optim.SGD, momentum=0.5)))
    assert equivalence.difference(reference, other, EXACT).startswith("in step 2, the update")


def test_other_dropout_masks_are_different_results():
    def recorded(layout):
        torch.manual_seed(0)
        model, images = nn.Dropout(), torch.ones(2, 3, 4, 4).contiguous(memory_format=layout)
        return record_steps(Subject(lambda: model(images), model, None))

    layouts = (torch.contiguous_format, torch.channels_last)
    assert "differs by" in equivalence.difference(*map(recorded, layouts), EXACT)


def test_a_small_wrong_gradient_is_noticed_among_large_ones(training):
    reference, subject = record_steps(training()), training()
    subject.model[6].bias.register_hook(lambda gradient: gradient * 1.1)
    assert "6.bias" in equivalence.difference(reference, record_steps(subject), EXACT)


def test_a_running_mean_that_is_all_rounding_rules_nothing_out():
    def build():
        torch.manual_seed(0)
        layers = (m for _ in range(3) for m in (nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)))
        model, images = nn.Sequential(*layers), torch.randn(8, 8, 64, 64) + 3
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-7)
        return Subject(
            lambda: (model(images).exp().mean().backward(), optimizer.step()), model, None
        )

    reference, subject = record_steps(build()), build()
    dl.apply_remedies(*subject, channels_last=True)
    buffers = [{key: one for key, one in step.items() if key[0] == "change"} for step in reference]
    assert equivalence.difference(buffers, record_steps(subject), EXACT) is None
    subject = build()
    subject.model[1].momentum = 0.2
    assert "1.running" in equivalence.difference(buffers, record_steps(subject), EXACT)


def test_the_remedies_change_what_runs(training, inference):
    subject = training()
    dl.apply_remedies(*subject, **FOR_TRAINING)
    expected = {"aten::_fused_adamw_", "dlprof_winograd::convolve", "mkldnn::_linear_pointwise"}
    assert expected <= operators_of(subject.step)
    subject = inference()
    dl.apply_remedies(*subject, **FOR_INFERENCE)
    subject.step()
    assert not {"aten::batch_norm", "aten::conv2d"} & operators_of(subject.step)


def test_undoing_leaves_the_model_as_it_was(training):
    subject, untouched = training(), training()
    attributes = [set(vars(module)) for module in subject.model.modules()]
    for one in (subject, untouched):
        one.step()
    dl.apply_remedies(*subject, **FOR_TRAINING, bf16=[""], compile=[""])()
    assert [set(vars(module)) for module in subject.model.modules()] == attributes
    for _ in range(2):
        assert torch.equal(subject.step(), untouched.step())


def test_a_failure_half_way_changes_nothing(training):
    subject = training()
    with pytest.raises(dl.DlprofError, match="no module 'missing'"):
        dl.apply_remedies(*subject, channels_last=True, fold_norm=CHAINS, prepack=["missing"])
    assert not any(map(replaced_call, subject.model.modules()))


def test_a_warmed_optimizer_keeps_its_state(training):
    def warmed():
        subject = training()
        for _ in range(3):
            subject.step()
        return subject

    assert departure(warmed, channels_last=True, fused_optimizer="fused") is None


def test_the_survey_finds_the_chains(training, inference):
    assert planned("fold_norm", training()) == planned("fold_norm", inference()) == CHAINS
    assert planned("prepack", inference()) == FOR_INFERENCE["prepack"]
    with pytest.raises(NotApplicable):
        planned("fold_norm", training(norm=nn.BatchNorm2d))
    with pytest.raises(NotApplicable):
        planned("prepack", training())


@pytest.mark.parametrize(
    "other_use", ["added", "returned", "hook", "shared norm", "activating norm"]
)
def test_a_convolution_whose_output_is_used_twice_is_not_folded(other_use):
    class Activating(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(4, 4, 1)
            self.norm = (Activating if other_use == "activating norm" else nn.BatchNorm2d)(4)

        def forward(self, x):
            middle = self.conv(x)
            extra = {"added": middle.sum, "returned": lambda: middle}.get(other_use, int)()
            return self.norm(middle), self.norm(x) if other_use == "shared norm" else extra

    model = Block().eval()
    if other_use == "hook":
        model.conv.register_forward_hook(lambda *_: None)
    with pytest.raises(NotApplicable):
        planned("fold_norm", Subject(lambda: model(torch.randn(2, 4, 5, 5)), model, None))


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("size", [(1, 1), (8, 12), (7, 5)])
def test_winograd_is_a_convolution(tile, size):
    torch.manual_seed(0)
    shapes = ((2, 5, *size), (6, 5, 3, 3), (6,))
    sources = [torch.randn(shape, requires_grad=True) for shape in shapes]
    ours, direct = winograd_conv2d(*sources, tile), functional.conv2d(*sources, padding=1)
    upstream = torch.randn_like(direct)
    results = [(y, *torch.autograd.grad(y, sources, upstream)) for y in (ours, direct)]
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


@torch._dynamo.config.patch(fail_on_recompile_limit_hit=True)
@pytest.mark.parametrize("part", ["model", "optimizer", "layer"])
@pytest.mark.slow
def test_the_user_may_compile_afterwards(training, part):
    torch.compiler.reset()

    def results(**remedies):
        subject = training()
        dl.apply_remedies(*subject, **remedies)
        compiled = partial(torch.compile, backend="eager")
        if part == "model":
            subject.model.compile(backend="eager")
        elif part == "optimizer":
            subject.optimizer.step = compiled(subject.optimizer.step)
        else:
            subject.model[1].forward = compiled(subject.model[1].forward)
        losses, images = [subject.step() for _ in range(2)], torch.ones(1, 3, 8, 8)
        with torch.no_grad():
            return losses, subject.model(images), compiled(subject.model)(images)

    torch.testing.assert_close(
        results(**FOR_TRAINING, prepack=True), results(), atol=1e-3, rtol=1e-3
    )


def test_backward_is_cut_where_no_optimizer_wants_it(training):
    subject = training(lambda parameters: torch.optim.SGD(list(parameters)[-2:]))
    plan = planned("cut_backward", subject)
    subject.model.zero_grad()
    undo = dl.apply_remedies(*subject, cut_backward=plan)
    assert "aten::convolution_backward" not in operators_of(subject.step)
    assert all(one.requires_grad for one in subject.model.parameters())
    second = torch.optim.SGD(subject.model[0].parameters())
    subject.step()
    assert second.param_groups[0]["params"][0].grad is not None
    assert subject.model[3].weight.grad is None
    undo()
    subject.step()
    assert subject.model[3].weight.grad is not None
    with pytest.raises(NotApplicable):
        planned("cut_backward", training())


def test_autograd_is_turned_off_for_inference_only():
    model = nn.Linear(2, 2).eval()
    subject = Subject(lambda: model(torch.ones(2)), model, None)
    dl.apply_remedies(*subject, cut_backward=planned("cut_backward", subject))
    assert not subject.step().requires_grad
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    assert model(torch.ones(2, requires_grad=True)).requires_grad
    model.train()
    assert subject.step().requires_grad
    model.eval()
    optimizer = torch.optim.SGD(model.parameters())
    assert subject.step().requires_grad and optimizer


def test_low_precision(training, inference):
    assert departure(inference, LOW_PRECISION, int8=planned("int8", inference())) is None
    assert departure(inference, EXACT, int8=["11"]) is not None
    subject = training()
    dl.apply_remedies(*subject, bf16=[""])
    seen = []
    subject.model[11].register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    assert (subject.model(torch.ones(1, 3, 4, 4)).dtype, *seen) == (torch.float32, torch.bfloat16)
    with pytest.raises(NotApplicable, match="inference"):
        planned("int8", training())


def test_the_transposed_linear_layers_of_gpt2():
    def build():
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=70, n_embd=64, n_layer=1, n_head=2)
        model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(70, (2, 8))
        return Subject(lambda: model(tokens, labels=tokens).loss.backward(), model, None)

    paths = planned("onednn_linear", build())
    assert "transformer.h.0.mlp.c_fc" in paths
    assert departure(build, onednn_linear=paths) is None


def test_the_code_applies_the_same_remedies(training):
    subject, name = training(), "it's\n\\ odd"
    subject.model.add_module(name, nn.Linear(64, 64))
    plan = {**FOR_TRAINING, "onednn_linear": ["11", name] * 10}
    space = subject._asdict()
    exec(code_for([(subject, plan)], {id(one): name for name, one in space.items()}), space)
    assert "onednn_linear" in handler_of(subject.model.get_submodule(name), Linear).options
    assert handler_of(subject.model[7], Convolution).options["winograd"] == {126: 4}
    space["undo"]()
    assert not any(map(replaced_call, subject.model.modules()))


@pytest.mark.parametrize("shape", [(1, 70), (1, 1, 70), (3, 5, 70), (256, 70), (257, 70)])
@pytest.mark.parametrize(("outputs", "bias"), [(64, True), (67, False)])
def test_split_linear_gives_what_the_layer_gives(shape, outputs, bias):
    layer, inputs = nn.Linear(70, outputs, bias), torch.randn(shape)
    with torch.no_grad():
        expected = layer(inputs)
        dl.apply_remedies(model=layer, split_linear=True)
        found, ran = layer(inputs), operators_of(lambda: layer(inputs))
    torch.testing.assert_close(found, expected, check_stride=True)
    assert ("aten::bmm" in ran) == (shape[0] <= 256)
    assert found.mul_(layer.weight[0, 0]).requires_grad


@pytest.mark.parametrize("outlier", [1e4, 0.0, float("inf")])
@torch.no_grad()
def test_in_int8_one_row_does_not_blur_the_others(outlier):
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(256, 256)), torch.randn(4, 256)
    rows[0] *= outlier
    expected = model(rows)
    dl.apply_remedies(model=model, int8=True)
    got = model(rows)
    assert (got[1:] - expected[1:]).norm() < 0.03 * expected[1:].norm()
    assert torch.equal(got.isfinite(), expected.isfinite())
    assert torch.equal(got[1:], expected[1:]) == (outlier == float("inf"))
