"""Each fault is really run, and then run again with its fix: where possible, the finding's code."""

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import functional

import dlprof_jupyter as dl
from benchmarks.workloads import FrozenNorm, focal_loss
from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile
from dlprof_jupyter.nn import sigmoid_focal_loss

from support.findings import accepted, finding, pasted

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.fixture(autouse=True)
def any_share_of_the_time_counts(monkeypatch):
    """So that no outcome depends on how busy the machine is."""
    monkeypatch.setattr(PreparedProfile, "exceeds", lambda self, ms, share: ms > 0)


def profiled(step, times=3, **variables):
    """As a cell that has these variables."""
    with dl.record(full=True) as recording:
        for _ in range(times):
            exec("step()", {"step": step, **variables})
    return recording.profile


def trained(model, inputs, optimizer=None, loss=torch.sum):
    def step():
        loss(model(inputs)).backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return profiled(step, model=model, optimizer=optimizer)


def inferred(model, inputs):
    with torch.no_grad():
        return profiled(lambda: model(inputs), model=model)


def convolutions(norm=nn.Identity):
    return nn.Sequential(nn.Conv2d(32, 32, 3), norm(32), nn.ReLU(), nn.Conv2d(32, 32, 3))


def images():
    return torch.randn(4, 32, 20, 20)


def linears():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))


@needs_onednn
def test_reorders():
    model = convolutions()
    found = finding(trained(model, images()), "reorders")
    assert found.module in ("model.0", "model.3") and found.remedy == "channels_last"
    pasted(found, model=model)
    assert not finding(trained(model, images(), loss=lambda out: (out * out).sum()), "reorders")


@needs_onednn
@pytest.mark.slow
def test_weight_reorders():
    model = convolutions().eval()
    found = finding(inferred(model, images()), "weight_reorders")
    assert found.remedy == "prepack"
    pasted(found, model=model)
    inferred(model, images())
    assert not finding(inferred(model, images()), "weight_reorders")
    assert not finding(trained(model, images()), "weight_reorders")


@needs_onednn
@pytest.mark.slow
def test_convolutions_outside_onednn(monkeypatch):
    model, inputs = convolutions().double(), images().double()
    found = finding(inferred(model, inputs), "onednn_coverage")
    assert "float64" in found.evidence
    assert "lowers the precision" in found.code
    model, inputs = model.float(), inputs.float()
    assert not finding(inferred(model, inputs), "onednn_coverage")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    found = finding(inferred(model, inputs), "onednn_coverage")
    assert "switched off" in found.evidence
    pasted(found)
    assert not finding(inferred(model, inputs), "onednn_coverage")


@needs_onednn
def test_changing_shapes():
    model = nn.Sequential(nn.Conv2d(11, 13, 3))

    def run(sizes, prepare=lambda batch: batch):
        batches = (prepare(torch.randn(4, 11, size, size)) for size in sizes)
        with torch.no_grad():
            return profiled(lambda: model(next(batches)), len(sizes))

    found = finding(run(range(20, 30)), "changing_shapes")
    assert found.module == "model.0"
    assert not finding(run(range(40, 50), accepted(found)["padded"]), "changing_shapes")
    assert not finding(run([70] * 9 + [71]), "changing_shapes")


def test_frozen_batch_norm():
    model = convolutions(FrozenNorm)
    profile = trained(model, images())
    found = finding(profile, "frozen_batch_norm")
    assert (found.module, found.remedy) == ("model.1", "fold_norm")
    pasted(found, model=model)
    assert not finding(trained(model, images()), "frozen_batch_norm")
    profile.source = "trace"
    profile.modules = profile.modules.iloc[:0]
    assert finding(profile, "frozen_batch_norm").module is None
    assert not finding(trained(convolutions(nn.BatchNorm2d), images()), "frozen_batch_norm")


def test_unfolded_batch_norm():
    model = convolutions(nn.BatchNorm2d).eval()
    found = finding(inferred(model, images()), "unfolded_batch_norm")
    assert found.module == "model.1"
    pasted(found, model=model)
    assert not finding(inferred(model, images()), "unfolded_batch_norm")


def test_backward_through_layers_that_no_optimizer_holds():
    net, inputs = linears(), torch.randn(4, 16)
    sgd = torch.optim.SGD(net[2].parameters())
    found = finding(trained(net, inputs, sgd), "frozen_backward")
    assert found.module in ("net.0", "net.1")
    accepted(found, model=net, optimizer=sgd)
    assert [one.requires_grad for one in net.parameters()] == [False, False, True, True]
    assert not finding(trained(net, inputs, sgd), "frozen_backward")


@pytest.mark.slow
def test_backward_through_frozen_layers_to_the_input():
    model, inputs = linears(), torch.randn(4, 16, requires_grad=True)
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[2].parameters())
    assert ".detach()" in finding(trained(model, inputs, optimizer), "frozen_backward").code
    detached = inputs.detach()
    assert not finding(trained(model, detached, optimizer), "frozen_backward")
    learns_the_input = torch.optim.SGD([inputs, *model[2].parameters()])
    assert not finding(trained(model, inputs, learns_the_input), "frozen_backward")


def test_tokens_are_not_blamed_for_a_gradient_that_a_hook_asks_for():
    model = nn.Sequential(nn.Embedding(9, 16), linears(), nn.Linear(16, 1))
    model[:2].requires_grad_(False)
    hook = model[0].register_forward_hook(lambda _, __, output: output.requires_grad_())
    model.disable_input_require_grads = hook.remove
    tokens, optimizer = torch.arange(4), torch.optim.SGD(model[2].parameters())
    accepted(finding(trained(model, tokens, optimizer), "frozen_backward"), model=model)
    assert not finding(trained(model, tokens, optimizer), "frozen_backward")


def test_frozen_layers_after_trained_ones_need_their_backward():
    model, critic, inputs = linears(), linears().requires_grad_(False), torch.randn(4, 16)
    model[2].requires_grad_(False)
    optimizer = torch.optim.SGD(model[0].parameters())
    profile = trained(lambda x: critic(x) - critic(model(x)), inputs, optimizer)
    assert not finding(profile, "frozen_backward")


def test_autograd_in_inference():
    model, inputs = linears().eval(), torch.randn(4, 16)
    found = finding(profiled(lambda: model(inputs)), "autograd_in_inference")
    assert found.module == "model"
    fixed = inferred(model, inputs)
    assert not finding(fixed, "autograd_in_inference")
    assert not finding(trained(model, inputs), "autograd_in_inference")
    model.forward = torch.no_grad()(model.forward)
    assert not finding(profiled(lambda: model(inputs)), "autograd_in_inference")


@pytest.mark.parametrize("with_grad", [True, False])
def test_autograd_in_an_evaluation_after_training(with_grad):
    model, inputs = linears(), torch.randn(4, 16)
    optimizer = torch.optim.SGD(model.parameters())

    def epoch():
        model.train()(inputs).sum().backward()
        optimizer.step()
        with torch.set_grad_enabled(with_grad):
            for _ in range(3):
                model.eval()(inputs)

    assert bool(finding(profiled(epoch, 1), "autograd_in_inference")) == with_grad


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "Adagrad", "SGD"])
def test_unfused_optimizer(kind):
    model, inputs = linears(), torch.randn(4, 16)
    settings = {"momentum": 0.9} if kind == "SGD" else {}
    stepper = getattr(torch.optim, kind)(model.parameters(), **settings)
    found = finding(trained(model, inputs, stepper), "unfused_optimizer")
    assert kind in found.title and found.remedy == "fused_optimizer"
    pasted(found, optimizer=stepper)
    assert not finding(trained(model, inputs, stepper), "unfused_optimizer")


def test_plain_sgd_has_nothing_to_fuse():
    model = linears()
    profile = trained(model, torch.randn(4, 16), torch.optim.SGD(model.parameters()))
    assert not finding(profile, "unfused_optimizer")


def test_autocast_is_judged_by_the_processor_that_the_profile_names():
    model, inputs = linears(), torch.randn(4, 16)
    with torch.autocast("cpu"):
        profile = inferred(model, inputs)
    for isa, is_emulated in (("Intel AVX2", True), ("Intel AMX with bfloat16", False)):
        profile.environment = replace(profile.environment, isa=isa)
        assert bool(finding(profile, "bf16_emulated")) == is_emulated


@pytest.mark.slow
def test_expensive_loss():
    model, inputs, targets = nn.Linear(8, 100), torch.randn(3000, 8), torch.zeros(3000, 100)

    def advice(loss):
        return finding(trained(model, inputs, loss=loss), "expensive_loss")

    focal = advice(lambda logits: focal_loss(logits, targets))
    assert focal.remedy == "focal_loss" and "3,000 × 100" in focal.evidence
    assert not advice(lambda logits: sigmoid_focal_loss(logits, targets, reduction="sum"))
    composed = advice(lambda out: ((out - targets).abs().add(1).log() * out.exp()).sum())
    assert composed.remedy == "compile"
    assert not advice(lambda out: functional.cross_entropy(out, torch.zeros(3000).long()))
    assert not advice(lambda out: functional.binary_cross_entropy_with_logits(out, targets))


@pytest.mark.parametrize(
    ("loss", "is_narrow"),
    [
        (lambda out: out.square().mean(), True),
        (lambda out: out.square().sum(), True),
        (lambda out: functional.mse_loss(out, torch.ones_like(out)), True),
        (lambda out: functional.cross_entropy(out, torch.zeros(8).long()), True),
        (lambda out: out.float().square().mean(), False),
        (lambda out: out.square().sum(dtype=torch.float32), False),
        (torch.autocast("cpu")(lambda out: functional.mse_loss(out, out.detach())), False),
    ],
)
def test_loss_in_bf16(loss, is_narrow):
    profile = trained(linears().bfloat16(), torch.randn(8, 16).bfloat16(), loss=loss)
    assert bool(finding(profile, "bf16_loss")) == is_narrow


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_dense_embedding(kind):
    model = nn.Sequential(kind(5000, 16), nn.Linear(16, 1))
    tokens, optimizer = torch.randint(5000, (4, 5)), torch.optim.SGD(model.parameters())
    found = finding(trained(model, tokens, optimizer), "dense_embedding")
    assert found.module == "model.0" and "20 rows of a 5,000 × 16" in found.evidence
    assert not finding(trained(model, tokens.repeat(100, 1), optimizer), "dense_embedding")
    assert "SparseAdam" not in found.code
    accepted(found, model=model)
    assert not finding(trained(model, tokens, optimizer), "dense_embedding")


def test_a_table_under_adam_is_said_to_need_an_optimizer_of_its_own():
    model = nn.Sequential(nn.Embedding(5000, 16), nn.Linear(16, 1))
    profile = trained(model, torch.arange(4), torch.optim.AdamW(model.parameters()))
    assert "SparseAdam" in finding(profile, "dense_embedding").code


def test_a_tied_embedding_stays_dense():
    model = nn.Sequential(nn.Embedding(5000, 16), nn.Linear(16, 5000))
    model[1].weight = model[0].weight
    assert not finding(trained(model, torch.arange(4)), "dense_embedding")


def test_an_odd_module_name_is_quoted():
    model = nn.Sequential()
    model.add_module("it's\n\")", nn.Embedding(5000, 16))
    accepted(finding(trained(model, torch.arange(4)), "dense_embedding"), model=model)
    assert model[0].sparse


@pytest.mark.parametrize("trains", [True, False])
def test_well_written_models_have_no_fault_in_their_structure(trains):
    """Even where any share of the time counts, only what depends on the machine is left."""
    faults = {"frozen_batch_norm", "frozen_backward", "autograd_in_inference", "unfused_optimizer"}
    faults |= {"expensive_loss", "bf16_loss", "dense_embedding", "changing_shapes", "data_wait"}
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    for model, inputs in (
        (nn.Sequential(nn.Embedding(20, 16), encoder), torch.randint(20, (4, 8))),
        (convolutions(nn.BatchNorm2d), images()),
    ):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        profile = trained(model, inputs, optimizer) if trains else inferred(model.eval(), inputs)
        assert not faults & {one.id for one in profile.findings}


def test_an_lstm_that_asks_about_cudnn_is_cpu_work():
    assert not PreparedProfile(inferred(nn.LSTM(4, 4), torch.randn(3, 2, 4))).on_gpu
