"""Each remedy in this process: same results, a clean undo, and checkpoints that load both ways."""

import copy
import inspect
import io
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import dlprof_jupyter as dl
from dlprof_jupyter.optimization import equivalence
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.code import code_for
from dlprof_jupyter.optimization.equivalence import EXACT, LOW_PRECISION, record_step
from dlprof_jupyter.optimization.subject import NotApplicable, Subject
from dlprof_jupyter.optimization.survey import survey
from dlprof_jupyter.optimization.winograd import winograd_conv2d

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
    reference, subject = record_step(build()), build()
    dl.apply_remedies(*subject, **remedies)
    return equivalence.difference(reference, record_step(subject), tolerance)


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


def test_a_wrong_remedy_is_noticed(training):
    assert "differs by" in departure(training, fold_norm=[("0", "4")])


def test_a_small_wrong_gradient_is_noticed_among_large_ones(training):
    reference, subject = record_step(training()), training()
    subject.model[6].bias.register_hook(lambda gradient: gradient * 1.1)
    assert "6.bias" in equivalence.difference(reference, record_step(subject), EXACT)


def test_a_running_mean_that_is_all_rounding_rules_nothing_out():
    def build():
        torch.manual_seed(0)
        layers = (m for _ in range(3) for m in (nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)))
        model, images = nn.Sequential(*layers), torch.randn(8, 8, 64, 64) + 3
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-7)
        return Subject(
            lambda: (model(images).exp().mean().backward(), optimizer.step()), model, None
        )

    reference, subject = record_step(build()), build()
    dl.apply_remedies(*subject, channels_last=True)
    buffers = {key: one for key, one in reference.items() if key[0] == "change"}
    assert equivalence.difference(buffers, record_step(subject), EXACT) is None
    subject = build()
    subject.model[1].momentum = 0.2
    assert "1.running" in equivalence.difference(buffers, record_step(subject), EXACT)


def test_the_remedies_change_what_runs(training, inference):
    subject = training()
    dl.apply_remedies(*subject, **FOR_TRAINING)
    assert {"aten::_fused_adamw_", "aten::bmm", "mkldnn::_linear_pointwise"} <= operators_of(
        subject.step
    )
    subject = inference()
    dl.apply_remedies(*subject, **FOR_INFERENCE)
    subject.step()
    assert not {"aten::batch_norm", "aten::relu_", "aten::conv2d"} & operators_of(subject.step)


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
    assert subject.model[0].weight.is_contiguous()
    assert "forward" not in vars(subject.model[0])


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9)])
@pytest.mark.parametrize("into_optimized", [True, False])
def test_checkpoints_load_both_ways(training, optimizer, into_optimized):
    source, target = training(optimizer), training(optimizer)
    dl.apply_remedies(*(target if into_optimized else source), **FOR_TRAINING)
    source.step()
    file = io.BytesIO()
    torch.save((source.model.state_dict(), source.optimizer.state_dict()), file)
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    target.model.load_state_dict(weights)
    target.optimizer.load_state_dict(state)
    assert bool(target.optimizer.param_groups[0]["fused"]) == into_optimized
    assert equivalence.difference(record_step(source), record_step(target), EXACT) is None


def test_a_warmed_optimizer_keeps_its_state(training):
    def warmed():
        subject = training()
        for _ in range(3):
            subject.step()
        return subject

    assert departure(warmed, channels_last=True, fused_optimizer="fused") is None


@pytest.mark.parametrize("through_data", [False, True])
def test_prepared_weights_follow_the_parameters(inference, through_data):
    subject, plain = inference(), inference()
    dl.apply_remedies(*subject, **FOR_INFERENCE)
    subject.step()
    for model in (subject.model, plain.model):
        for tensor in (model[0].weight, model[4].running_var, model[11].weight):
            (tensor.data if through_data else tensor.detach()).mul_(1.5)
    torch.testing.assert_close(subject.step(), plain.step(), atol=1e-4, rtol=1e-4)


def test_a_folded_norm_learns_again_in_training_mode(inference):
    subject, plain = inference(), inference()
    dl.apply_remedies(*subject, **FOR_INFERENCE)
    for model in (subject.model, plain.model):
        model.train()
    torch.testing.assert_close(subject.step(), plain.step(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(subject.model[4].running_mean, plain.model[4].running_mean)


def test_a_copy_of_the_model_uses_its_own_weights(inference):
    subject, images = inference(), torch.ones(1, 3, 8, 8)
    dl.apply_remedies(*subject, **FOR_INFERENCE)
    with torch.no_grad():
        before, other = subject.model(images), copy.deepcopy(subject.model)
        subject.model[0].weight.zero_()
        torch.testing.assert_close(other(images), before)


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


def test_a_compiler_follows_the_remedies_without_a_break(training):
    subject, plain, images = training(), training(), torch.randn(2, 3, 18, 14)
    dl.apply_remedies(*subject, **FOR_TRAINING)
    for model in (torch.compile(subject.model, backend="aot_eager", fullgraph=True), plain.model):
        model(images).square().mean().backward()
    gradients = [[p.grad for p in one.model.parameters()] for one in (subject, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_backward_is_cut_where_no_optimizer_wants_it(training):
    subject = training(lambda parameters: torch.optim.SGD(list(parameters)[-2:]))
    plan = planned("cut_backward", subject)
    undo = dl.apply_remedies(*subject, cut_backward=plan)
    assert "aten::convolution_backward" not in operators_of(subject.step)
    undo()
    assert "aten::convolution_backward" in operators_of(subject.step)
    with pytest.raises(NotApplicable):
        planned("cut_backward", training())


def test_autograd_is_turned_off_for_inference_only():
    model = nn.Linear(2, 2).eval()
    subject = Subject(lambda: model(torch.ones(2)), model, None)
    dl.apply_remedies(*subject, cut_backward=planned("cut_backward", subject))
    assert not subject.step().requires_grad
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    model.train()
    assert subject.step().requires_grad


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


def my_focal_loss(logits, targets, power=2, hard=False):
    miss = (targets - logits.sigmoid()).abs() if hard else torch.lerp(*_sides(logits), targets)
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (entropy * miss**power * (0.7 - 0.4 * targets)).mean()


def _sides(logits):
    return logits.sigmoid(), (-logits).sigmoid()


@pytest.mark.parametrize(("hard", "replaced"), [(False, True), (True, False)])
def test_a_focal_loss_is_replaced_only_where_it_is_the_same_function(hard, replaced):
    logits, targets = torch.randn(500, 80, requires_grad=True), torch.rand(500, 80)
    subject = Subject(lambda: my_focal_loss(logits, targets, 1.5, hard=hard), nn.ReLU(), None)
    before = subject.step()
    undo = dl.apply_remedies(*subject, focal_loss=planned("focal_loss", subject))
    after = subject.step()
    undo()
    torch.testing.assert_close(after, before)
    assert ("FocalLoss" in type(after.grad_fn).__name__) == replaced
    assert inspect.isfunction(my_focal_loss)


def test_the_code_applies_the_same_remedies(training):
    subject, name = training(), "it's\n\\ odd"
    subject.model.add_module(name, nn.Linear(64, 64))
    plan = {**FOR_TRAINING, "onednn_linear": ["11", name] * 10}
    space = subject._asdict()
    exec(code_for(subject, plan), space)
    assert subject.model.get_submodule(name).forward.in_onednn
    assert subject.model[7].forward.tiles == {126: 4}
    space["undo"]()
    assert "forward" not in vars(subject.model[7])
