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
