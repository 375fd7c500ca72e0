"""Single guards, at the edges that random use seldom reaches."""

import copy
import inspect
import io
import math
import pickle
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.layers.derived import Derived
from dlprof_jupyter.optimization.remedies import bf16, compile
from dlprof_jupyter.optimization.remedy import RemedyGaveUp
from dlprof_jupyter.projection.prediction.dry_run import DryRun
from dlprof_jupyter.torch_compat.event_inputs import inputs_in
from dlprof_jupyter.torch_compat.module_calls import replaced_call
from dlprof_jupyter.torch_compat.write_watch import move_out_of_files

from support.zoo import FrozenNorm, Zoo, batch_norm

INFERENCE = dict.fromkeys(("fold_norm", "prepack", "fuse_depthwise", "channels_last"), True)
close = partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)


def counts_of(function):
    with torch.profiler.profile() as profiler:
        function()
    return {one.key: one.count for one in profiler.key_averages()}


def with_twin(model, **remedies):
    twin = copy.deepcopy(model)
    dl.apply_remedies(model=model, **remedies)
    return model, twin


def mapped(tmp_path):
    torch.save(torch.rand(100, 8), tmp_path / "weights.pt")
    return torch.load(tmp_path / "weights.pt", mmap=True)


@pytest.mark.parametrize("memory", ["own", "viewed before", "numpy's", "shared", "mapped", "moved"])
def test_a_write_to_one_value_is_noticed_wherever_it_lies(memory, tmp_path):
    array, made, derived = np.ones((100, 8), "float32"), [], Derived()
    weight = {
        "numpy's": lambda: torch.from_numpy(array),
        "shared": lambda: torch.ones(100, 8).share_memory_(),
        "mapped": lambda: mapped(tmp_path),
        "moved": lambda: mapped(tmp_path),
    }.get(memory, lambda: torch.ones(100, 8))()
    if memory == "viewed before":
        array = weight.numpy()
    address = weight.data_ptr()
    if memory in ("moved", "numpy's", "shared"):
        move_out_of_files([weight])
    assert (weight.data_ptr() != address) == (memory == "moved")

    def get():
        return derived.get([weight], lambda: made.append(1) or weight.clone())

    get()
    compared = "aten::equal" in counts_of(get)
    assert len(made) == 1 and compared == (memory not in ("own", "moved"))
    (array if memory in ("viewed before", "numpy's") else weight.data)[37, 3] = -5
    assert get()[37, 3] == -5


def test_one_watch_does_not_hide_a_write_from_another():
    weight, first, second = torch.ones(4), Derived(), Derived()
    for value in (1, 2):
        weight.data[0] = value
        assert (
            first.get([weight], weight.clone)[0] == second.get([weight], weight.clone)[0] == value
        )


def test_layers_are_merged_and_weights_packed_once():
    (model, twin), images = with_twin(Zoo().eval(), **INFERENCE), torch.randn(1, 3, 8, 8)
    with torch.no_grad():
        close(model(images), twin(images))
        counts = counts_of(lambda: model(images))
    assert counts["mkldnn::_convolution_pointwise"] + 2 * counts["dlprof_conv_pair::convolve"] == 4
    assert not {"aten::batch_norm", "aten::rsqrt", "aten::hardtanh_", "aten::conv2d"} & {*counts}
    assert not [name for name in counts if "reorder" in name]


def test_a_profile_shows_merged_work_in_the_convolution():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), batch_norm(4), nn.ReLU()).eval()
    dl.apply_remedies(model=model, fold_norm=True)
    step = torch.no_grad()(lambda: model(torch.ones(1, 4, 8, 8)))
    step()
    with dl.record() as recording:
        step()
    sites = recording.profile.call_sites
    assert sites["module"][sites["name"] == "mkldnn::_convolution_pointwise"].tolist() == [
        "model.0"
    ]


def test_activations_stay_channels_last_between_convolutions():
    block = [nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    model, _ = with_twin(nn.Sequential(*block, *copy.deepcopy(block)), channels_last=True)
    with torch.profiler.profile(record_shapes=True) as profiler:
        model(torch.randn(2, 8, 16, 16))
    result = profiler.profiler.kineto_results
    convolutions = [one for one in result.events() if one.name() == "aten::convolution"]
    assert [inputs_in(result).strides(one)[0][1] for one in convolutions] == [1, 1]
    # One copy on the way in and one on the way out.
    images = [
        one for one in profiler.events() if one.input_shapes and one.input_shapes[0][:1] == [2]
    ]
    assert sum(one.name == "aten::clone" for one in images) == 2


class Between(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(4, 4, 3), batch_norm(4), nn.ReLU(inplace=True)
        self.use = use

    def forward(self, images):
        return self.use(self, images.clone())


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, gradient: -gradient)


def in_another_thread(net, images):
    raw, results = net.conv(images), []
    thread = threading.Thread(target=lambda: results.append(raw.view(-1) + 0))
    thread.start()
    thread.join()
    return results[0]


def overwritten_later(net, images):
    raw = net.conv(images)
    normed = net.norm(raw)
    net.relu(normed)
    images.zero_()
    net.conv.weight.data.mul_(2)
    return raw, normed


def in_another_mode(net, images):
    raw = net.conv(images)
    with torch.autocast("cpu"), torch.device("cpu"):
        return net.norm(raw), raw.view(-1)


USES = [
    in_another_thread,
    overwritten_later,
    in_another_mode,
    lambda net, images: Reversed.apply(net.conv(images)).view(-1),
    lambda net, images: torch.jit.trace(lambda x: x.view(-1), images)(net.conv(images)),
    lambda net, images: torch.compile(lambda x: x.view(-1) + 1, backend="eager")(net.conv(images)),
    lambda net, images: torch.from_numpy(net.conv(images).detach().numpy()).view(-1),
    lambda net, images: torch.cat([net.conv(images), images[..., 2:, 2:]], 1).view(-1),
    lambda net, images: images[..., 2:, 2:].clone().add_(net.conv(images)).view(-1),
    lambda net, images: pickle.loads(pickle.dumps(net.conv(images).detach())),
    lambda net, images: SimpleNamespace(kept=net.conv(images)),
    lambda net, images: functional.dropout(net.conv(images)),
]


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("use", USES)
def test_other_code_between_layers_meets_an_ordinary_tensor(use, with_gradients):
    results, images = [], torch.randn(2, 4, 7, 7)
    for model in with_twin(Between(use).eval(), **INFERENCE):
        torch.manual_seed(0)
        with torch.set_grad_enabled(with_gradients):
            result = model(images)
        results.append(result.kept.view(-1) if isinstance(result, SimpleNamespace) else result)
    close(*results, check_stride=True)
    assert not torch._C._len_torch_function_stack()


def test_an_error_inside_the_model_leaves_nothing_behind():
    model, _ = with_twin(Between(lambda net, images: (net.conv(images), 1 / 0)).eval(), **INFERENCE)
    with torch.no_grad(), pytest.raises(ZeroDivisionError):
        model(torch.randn(1, 4, 5, 5))
    assert not torch._C._len_torch_function_stack()
    with torch.no_grad(), pytest.raises(RuntimeError, match="to have 4 channels"):
        model(torch.randn(1, 3, 5, 5))


def test_a_transformer_after_a_folded_stem_keeps_its_fast_path():
    def use(net, images):
        raw = net.conv(images)
        images.sum()
        return net.encoder(raw.flatten(2).transpose(1, 2))

    model = Between(use)
    model.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    dl.apply_remedies(model=model.eval(), fold_norm=True)
    counts = counts_of(torch.no_grad()(lambda: model(torch.randn(1, 4, 5, 5))))
    assert "aten::_transformer_encoder_layer_fwd" in counts


class Clamping(FrozenNorm):
    def forward(self, images):
        return FrozenNorm.forward(self, images).clamp(min=-1e4)


class Counting(FrozenNorm):
    calls = 0

    def forward(self, images):
        self.calls += 1
        return images * self.weight[:, None, None]


@pytest.mark.parametrize("kind", [Clamping, Counting])
def test_a_norm_that_does_more_than_scale_and_shift_runs_as_it_is(kind):
    model, twin = with_twin(nn.Sequential(nn.Conv2d(4, 4, 1), kind(4)), fold_norm=True)
    images = 1e6 * torch.randn(1, 4, 3, 3)
    with torch.no_grad():
        close(model(images), twin(images), atol=1)
    assert getattr(model[1], "calls", 1) == 1


def test_saved_and_exported_models_are_plain():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), batch_norm(4), nn.ReLU()).eval()
    (model, twin), images = with_twin(model, **INFERENCE), torch.randn(1, 4, 5, 5)
    torch.save(model, file := io.BytesIO())
    assert b"dlprof" not in file.getvalue()
    with torch.no_grad():
        traced, exported = torch.jit.trace(model, images), torch.export.export(model, (images,))
        for other in (
            traced,
            exported.module(),
            torch.jit.script(model),
            torch.fx.symbolic_trace(model),
        ):
            close(other(images), twin(images))
    assert "mkldnn" not in f"{traced.inlined_graph}{exported}"


def test_applying_twice_is_harmless_and_any_undo_undoes_it():
    model = Zoo()
    first, second = (dl.apply_remedies(model=model, **INFERENCE) for _ in range(2))
    third = dl.apply_remedies(model=model, winograd=True)
    second()
    assert [name for name, one in model.named_modules() if replaced_call(one)] == ["wide.0"]
    first()
    third()
    assert not any(map(replaced_call, model.modules()))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": None, "prepack": True}, "pass model="),
        ({"model": None, "fused_optimizer": True}, "pass optimizer="),
        ({"prepack": 3}, "prepack cannot take 3"),
        ({"winograd": {"wide.0": {1: 3}}}, "tile is 0, 2 or 4"),
        ({"fold_norm": [("stem", "relu")]}, "not a batch norm"),
    ],
)
def test_bad_settings(settings, cause):
    with pytest.raises(dl.DlprofError, match=cause):
        dl.apply_remedies(**{"model": Zoo(), **settings})


OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.1, weight_decay=0.1),
    partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, maximize=True),
    partial(torch.optim.Adam, amsgrad=True, weight_decay=0.1),
    lambda weights: torch.optim.Adam(weights, lr=torch.tensor(0.01)),
    partial(torch.optim.Adagrad, lr_decay=0.1),
    *(
        getattr(torch.optim, name)
        for name in ["AdamW", "Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam"]
    ),
    *(getattr(torch.optim, name) for name in ["RAdam", "RMSprop", "Rprop"]),
]


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_optimizers_take_the_same_steps_with_gradients_that_come_and_go(make):
    def run(fused):
        torch.manual_seed(0)
        last = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
        values = (torch.randn(5, 7), torch.randn(7, 5).T, last, torch.randn(9).double())
        optimizer = make(weights := [nn.Parameter(one) for one in values])
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        dl.apply_remedies(optimizer=optimizer, fused_optimizer=fused)
        for turn in range(6):
            for place, one in enumerate(weights):
                gradient = torch.randn(one.shape, dtype=one.dtype)
                like = torch.empty_like(one).copy_(gradient) if turn % 2 else gradient
                one.grad = like if turn >= place else None
            optimizer.step()
            schedule.step()
        state = optimizer.state_dict()
        return (weights, [one.grad for one in weights], state["state"]), state["param_groups"]

    (got, settings), (expected, same_settings) = run(True), run(False)
    close(got, expected, check_stride=True)
    assert settings == same_settings


def test_sparse_gradients_stay_with_the_optimizer():
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    dl.apply_remedies(optimizer=optimizer, fused_optimizer=True)
    model(torch.tensor([2])).sum().backward()
    expected = [one.detach() - 0.1 * one.grad.to_dense() for one in model.parameters()]
    assert counts_of(optimizer.step)["aten::_fused_sgd_"] == 1
    close(list(model.parameters()), expected)


SETTINGS, LOG = {"gamma": 2.0}, []


def plain_loss(logits, targets, alpha=0.3):
    p = logits.sigmoid()
    loss = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    loss *= (1 - p * targets - (1 - p) * (1 - targets)) ** SETTINGS["gamma"]
    return (loss * (alpha * targets + (1 - alpha) * (1 - targets))).sum()


def logged(logits, targets):
    LOG.append(1)
    return plain_loss(logits, targets)


@pytest.mark.parametrize(
    ("loss", "is_replaced"),
    [
        (plain_loss, True),
        (logged, False),
        (
            lambda x, t: (
                plain_loss(x, t) - plain_loss(x * (t == 0.5), t * (t == 0.5)) * (t == 0.5).any()
            ),
            False,
        ),
        (lambda x, t: plain_loss(x.clamp(-25, 25), t), False),
        (lambda x, t: plain_loss(x, t) / (1 + x.numel() // 10_000), False),
        (lambda x, t: plain_loss(x, t) if t.sum() else x.sum() * 0, False),
    ],
)
def test_a_focal_loss_is_replaced_only_while_it_is_the_same_formula(loss, is_replaced, monkeypatch):
    logits, targets = torch.randn(500, 80, requires_grad=True), torch.rand(500, 80)
    my_focal_loss = loss

    def step():
        return my_focal_loss(logits, targets)

    undo = dl.apply_remedies(step, focal_loss=["my_focal_loss"])
    for gamma in (2.0, 0.5):
        monkeypatch.setitem(SETTINGS, "gamma", gamma)
        LOG.clear()
        got, expected = step(), loss.__wrapped__(logits, targets)
        close(got, expected)
        assert ("FocalLoss" in type(got.grad_fn).__name__) == is_replaced
        assert len(LOG) in (0, 2)
    undo()
    assert "FocalLoss" not in type(step().grad_fn).__name__


def test_bf16_does_not_train_on_a_processor_that_only_converts_it(monkeypatch):
    monkeypatch.setattr(bf16, "only_converts_bf16", lambda: True)
    (model, twin), data = with_twin(nn.Linear(64, 64), bf16=True), torch.randn(4, 64)
    assert torch.equal(model(data), twin(data))
    with torch.no_grad():
        assert not torch.equal(model(data), twin(data))
    with pytest.raises(Exception, match="cannot multiply in bf16"):
        bf16.Bf16().plan(None, None)


def test_a_graph_that_does_not_compile_runs_as_it_is(monkeypatch):
    monkeypatch.setattr(compile, "backend_named", lambda _: 1 / 0)
    (model, twin), data = with_twin(nn.Linear(4, 4), compile=True), torch.randn(4)
    with torch.no_grad(), pytest.warns(RemedyGaveUp, match="division by zero"):
        assert torch.equal(model(data), twin(data))


def scriptable_focal_loss(logits, targets, gamma: float = 2.0):
    p = logits.sigmoid()
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (entropy * (p + targets - 2 * p * targets) ** gamma).sum()


def test_a_replaced_loss_is_still_the_same_function():
    loss, pair = (
        scriptable_focal_loss,
        (torch.randn(500, 80, requires_grad=True), torch.rand(500, 80)),
    )
    signature, expected = inspect.signature(loss), loss(*pair)
    undo = dl.apply_remedies(lambda: scriptable_focal_loss, focal_loss=True)
    try:
        assert scriptable_focal_loss is loss and inspect.signature(loss) == signature
        assert "FocalLoss" in type(loss(*pair).grad_fn).__name__
        for other in (torch.jit.script(loss), torch.compile(loss, backend="eager", fullgraph=True)):
            close(other(*pair), expected)
    finally:
        undo()


def test_a_constant_that_is_a_tensor_is_followed():
    class Focal(nn.Module):
        def __init__(self):
            super().__init__()
            self.entropy = nn.BCEWithLogitsLoss(reduction="none", pos_weight=torch.ones(1))

        def forward(self, logits, targets):
            p = logits.sigmoid()
            return self.entropy(logits, targets) * (p + targets - 2 * p * targets) ** 1.5

    model, twin = with_twin(Focal(), focal_loss=True)
    pair = (torch.randn(500, 80, requires_grad=True), torch.rand(500, 80))
    assert "FocalLoss" in type(model(*pair).grad_fn).__name__
    for one in (model, twin):
        one.entropy.pos_weight.data.fill_(3)
    close(model(*pair), twin(*pair))


@pytest.mark.parametrize("value", [math.nan, math.inf, -3e38])
@pytest.mark.parametrize("remedy", [*INFERENCE, "winograd"])
def test_a_bad_pixel_spoils_what_it_would_and_no_more(remedy, value):
    wide = [nn.Conv2d(32, 32, 3, padding=1), batch_norm(32), nn.ReLU()]
    pair = [nn.Conv2d(32, 32, 3, groups=32), batch_norm(32), nn.ReLU6(), nn.Conv2d(32, 8, 1)]
    model, twin = with_twin(nn.Sequential(*wide, *pair).eval(), **{"fold_norm": True, remedy: True})
    images = torch.randn(1, 32, 14, 14)
    images[0, 3, 6, 6] = value
    with torch.no_grad():
        got, expected = model(images), twin(images)
    close(got[..., :2, :], expected[..., :2, :])
    assert not math.isnan(value) or torch.equal(got.isnan(), expected.isnan())


def test_group_norm_keeps_its_precision_and_its_backward_pass():
    model = nn.Sequential(nn.Conv2d(3, 8, 1).requires_grad_(False), nn.GroupNorm(8, 8))
    (model, twin), images = with_twin(model, channels_last=True), 288 + torch.randn(1, 3, 64, 64)
    close(outputs := model(images), twin(images), atol=1e-2)
    outputs.sum().backward()


def test_a_graph_of_weights_that_were_updated_since_is_still_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    dl.apply_remedies(optimizer=optimizer, fused_optimizer=True)
    (loss := model(torch.ones(4))).backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_layers_that_are_lazy_or_edited_by_hand():
    layers = (
        nn.Conv2d(4, 4, 3),
        batch_norm(4),
        nn.Conv2d(4, 4, 1),
        nn.Flatten(),
        nn.Linear(64, 64),
    )
    model, twin = with_twin(nn.Sequential(*layers).eval(), **INFERENCE, onednn_linear=True)
    images, values = torch.randn(2, 4, 9, 9), torch.randn(128)
    for one in (model, twin):
        one[0].stride, one[2].bias.data, one[4].bias.data = 2, values[:8:2], values[::2]
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            close(model(images), twin(images))
    lazy = nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.LazyLinear(3))
    dl.apply_remedies(model=lazy, **INFERENCE)
    assert lazy(images).shape == (2, 4, 7, 3)


def test_a_prediction_traces_what_the_remedies_run():
    model, _ = with_twin(Zoo().eval(), **INFERENCE)
    trace = DryRun().run(torch.no_grad()(lambda: model(torch.ones(1, 3, 8, 8))), False)
    assert not [one.name for one in trace.calls if "batch_norm" in one.name]
