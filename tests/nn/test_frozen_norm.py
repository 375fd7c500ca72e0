import pytest
import torch
from torch.testing import assert_close

from dlprof_jupyter import DlprofError
from dlprof_jupyter.nn import FrozenBatchNorm2d


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_it_loads_and_equals_a_batch_norm_in_eval_mode(layout):
    trained = torch.nn.Sequential(torch.nn.BatchNorm2d(3, eps=0.1)).eval()
    for tensor in list(trained.state_dict().values())[:4]:
        tensor.uniform_(0.5, 2)
    frozen, state = torch.nn.Sequential(FrozenBatchNorm2d(3, eps=0.1)), trained.state_dict()
    frozen.load_state_dict(state)
    assert list(state) == [*frozen.state_dict(), "0.num_batches_tracked"]
    assert list(frozen.parameters()) == []

    x = torch.randn(2, 3, 4, 5).to(memory_format=layout).requires_grad_()
    ours, theirs = frozen.train()(x), trained(x)
    assert_close(ours, theirs, check_stride=True)
    assert_close(*(torch.autograd.grad(y, x, x.detach()) for y in (ours, theirs)))
    assert_close(torch.fx.symbolic_trace(frozen)(x), theirs)


def test_a_wrong_shape_is_not_broadcast():
    with pytest.raises(DlprofError, match=r"\[N, 3, H, W\]"):
        FrozenBatchNorm2d(3)(torch.ones(2, 1, 4, 4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_input_keeps_its_type(dtype):
    trained, frozen = torch.nn.BatchNorm2d(3).eval(), FrozenBatchNorm2d(3)
    trained.running_mean.fill_(100.3)
    frozen.load_state_dict(trained.state_dict())
    x = (100 + torch.randn(2, 3, 4, 5)).to(dtype)
    assert_close(frozen(x), trained(x))


@pytest.mark.parametrize("native", ["0", "1"])
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("count", [1, 2])
def test_with_a_residual_and_a_relu(native, relu, layout, count, monkeypatch):
    monkeypatch.setenv("DLPROF_NATIVE", native)
    layer = FrozenBatchNorm2d(19, relu=relu)
    for buffer in layer.buffers():
        buffer.uniform_(0.5, 2)
    inputs = [torch.randn(2, 19, 31, 33).to(memory_format=layout), torch.randn(2, 19, 31, 33)]
    inputs[0][0, 0, 0, 0] = torch.nan
    inputs = [one.requires_grad_() for one in inputs[:count]]

    def usual(x, residual=0):
        terms = (layer.running_mean, layer.running_var, layer.weight, layer.bias)
        result = torch.nn.functional.batch_norm(x, *terms) + residual
        return result.relu() if relu else result

    def outcome(call):
        loss = (result := call(*inputs)).square().sum()
        slopes = torch.autograd.grad(loss, inputs, retain_graph=True)
        (again,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
        return result, slopes, torch.autograd.grad(again.square().sum(), inputs)

    torch.testing.assert_close(outcome(layer), outcome(usual), rtol=1e-4, atol=1e-3, equal_nan=True)
    assert ("FrozenNorm" in layer(*inputs).grad_fn.name()) == (native == "1")


def test_it_can_be_scripted_and_traced():
    layer, images = FrozenBatchNorm2d(8, relu=True), torch.randn(1, 8, 64, 64)
    for made in (torch.jit.script(layer), torch.fx.symbolic_trace(layer)):
        torch.testing.assert_close(made(images, images), layer(images, images))
