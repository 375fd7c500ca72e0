import copy

import pytest
import torch
from torch.testing import assert_close

from dlprof_jupyter import DlprofError
from dlprof_jupyter.nn import Lamb, lamb


def by_the_paper(weight, gradients, lr, decay):
    weight, mean, square = weight.detach().double(), 0, 0
    for step, gradient in enumerate(gradients, 1):
        mean = 0.9 * mean + 0.1 * gradient.double()
        square = 0.999 * square + 0.001 * gradient.double() ** 2
        update = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-6)
        update = update + decay * weight
        trust = weight.norm() / update.norm() if weight.any() and update.any() else 1
        weight = weight - lr * trust * update
    return weight


@pytest.fixture(autouse=True, params=["0", "1"], ids=["plain", "native"])
def small_chunks(monkeypatch, request):
    monkeypatch.setenv("DLPROF_NATIVE", request.param)
    torch.manual_seed(0)
    monkeypatch.setattr(lamb, "_SMALL_ELEMENTS", 50)
    monkeypatch.setattr(lamb, "_SMALL_PER_CALL", 2)
    monkeypatch.setattr(lamb, "_ELEMENTS_PER_THREAD", 130 // torch.get_num_threads() + 1)


@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("same_layout", [True, False])
def test_every_kind_of_tensor_follows_the_paper(dtype, decay, same_layout):
    shapes = [(), (0,), (7,), (3, 4), (60,), (33, 21), (301, 251)]
    weights = [torch.randn(shape, dtype=dtype) for shape in shapes]
    for size in (2, 5):
        weights.append(torch.randn([size] * 4, dtype=dtype).to(memory_format=torch.channels_last))
    weights += [torch.zeros(9, dtype=dtype), torch.zeros(90, dtype=dtype)]
    weights += [torch.randn(20, 20, dtype=dtype)[::2], torch.randn(400, dtype=dtype)[100:]]
    layout = torch.preserve_format if same_layout else torch.contiguous_format
    gradients = [[torch.randn_like(w, memory_format=layout) for _ in range(3)] for w in weights]
    expected = [by_the_paper(w, g, 0.1, decay) for w, g in zip(weights, gradients, strict=True)]
    optimizer = Lamb(weights, lr=0.1, weight_decay=decay)
    for step in range(3):
        for weight, series in zip(weights, gradients, strict=True):
            weight.grad = series[step].clone()
        optimizer.step()
    tolerance = {torch.float32: 1e-5, torch.float64: 1e-12, torch.bfloat16: 0.02}[dtype]
    assert_close(weights, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
    assert_close([weight.grad for weight in weights], [series[-1] for series in gradients])


def test_training_resumes_from_a_checkpoint_or_a_copy():
    def train(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = model(torch.ones(20)).square().sum()
            loss.backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(3)]

    model = torch.nn.Linear(20, 10)
    optimizer = Lamb([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.02}], lr=0.01)
    losses = train(model, optimizer)
    assert losses == sorted(losses, reverse=True)
    twin, loaded = copy.deepcopy((model, optimizer)), copy.deepcopy(model)
    fresh = Lamb([{"params": [loaded.weight]}, {"params": [loaded.bias]}])
    fresh.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert train(model, optimizer) == pytest.approx(train(*twin))
    train(loaded, fresh)
    assert_close(loaded.state_dict(), model.state_dict())


def test_a_refusal_changes_nothing():
    dense, sparse, unused = (torch.ones(3) for _ in range(3))
    dense.grad, sparse.grad = torch.ones(3), torch.ones(3).to_sparse()
    with pytest.raises(DlprofError, match="sparse"):
        Lamb([{"params": [dense, unused]}, {"params": [sparse]}]).step()
    assert dense.tolist() == [1, 1, 1]
    with pytest.raises(DlprofError, match="lr"):
        Lamb([dense], lr=-1)
    with pytest.raises(DlprofError, match="betas"):
        Lamb([dense], betas=(0.9, 1))
