import copy
from collections import Counter
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dlprof_jupyter as dl
from dlprof_jupyter.projection.prediction.dry_run import DryRun, kernel_calls
from dlprof_jupyter.projection.prediction.tracing import steady_trace


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.name())
        return func(*args, **(kwargs or {}))


def trained(model, loss):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(*inputs):
        optimizer.zero_grad()
        value = loss(*inputs)
        value.backward()
        optimizer.step()
        return value.item()

    return step, optimizer


def bert():
    config = transformers.BertConfig(
        vocab_size=100, hidden_size=24, num_hidden_layers=1, intermediate_size=32
    )
    model, tokens = transformers.BertForMaskedLM(config), torch.randint(100, (2, 9))
    mask = torch.ones_like(tokens)
    return trained(model, lambda: model(tokens, attention_mask=mask, labels=tokens).loss)[0]


def convolutions_and_lstm():
    front, lstm = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), nn.LSTM(36, 5)
    model, images = nn.ModuleList([front, lstm]), torch.randn(2, 3, 8, 8)
    return trained(model, lambda: lstm(front(images).flatten(2))[0].sum())[0]


def sparse_lookups():
    table, indices = nn.EmbeddingBag(1000, 8, mode="sum", sparse=True), torch.randint(9, (6, 5))
    optimizer = torch.optim.SGD(table.parameters())
    return lambda: (
        optimizer.zero_grad(),
        table(indices).square().sum().backward(),
        optimizer.step(),
    )


def updates_of_lists(option):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters(), **{option: True})
    return lambda: (optimizer.zero_grad(), model(torch.ones(4)).sum().backward(), optimizer.step())


@pytest.mark.parametrize(
    "build",
    [
        *(bert, convolutions_and_lstm, sparse_lookups),
        *(partial(updates_of_lists, option) for option in ("fused", "foreach")),
    ],
)
def test_a_dry_run_makes_the_calls_of_a_real_warmed_up_step(build):
    step = build()
    step()
    with Calls() as real:
        step()
    trace = steady_trace(DryRun(), build())
    assert Counter(one.name for one in trace.calls) == Counter(real.seen)
    assert not (trace.guessed or trace.varies)


def test_lookups_carry_their_reuse():
    trace = steady_trace(DryRun(), sparse_lookups())
    lookup = next(call for call in kernel_calls(trace) if call.name == "_embedding_bag")
    assert lookup.arguments[1].reuse.distinct <= 9


def test_shapes_that_depend_on_values_are_reported():
    model, data = nn.Linear(100, 100), torch.randn(3, 100)
    assert steady_trace(DryRun(), lambda: model(data[data[:, 0] > 0])).from_data == {"index"}
    assert steady_trace(DryRun(), lambda: model(data).nonzero()).guessed == {"nonzero"}


@pytest.mark.slow
def test_a_batch_that_was_never_run_is_predicted_and_nothing_is_touched():
    model = nn.Sequential(nn.Linear(256, 512), nn.Dropout(), nn.Linear(512, 8))
    step, optimizer = trained(model, lambda batch: model(batch).square().mean())
    step(torch.randn(2, 256))
    batches = {rows: torch.randn(rows, 256) for rows in (1024, 3072, 2048)}

    def state():
        gradients = [one.grad for one in model.parameters()]
        return model.state_dict(), optimizer.state_dict()["state"], gradients, torch.get_rng_state()

    before = copy.deepcopy(state())
    results = {rows: dl.predict(step, batch, threads=1) for rows, batch in batches.items()}
    torch.testing.assert_close(state(), before, atol=0, rtol=0)

    result = results[2048]
    assert result.step_ms > result.table["kernel_ms"].sum() > 0
    assert set(result.table["basis"][result.table["name"] == "aten::addmm"]) == {"modelled"}
    assert "[2048, 256]" in " ".join(result.table["shapes"])
    # The batch, dropout's input, mask and output; then weights, gradients and two moments.
    least = 4 * 2048 * (256 + 3 * 512)
    assert least < result.peak_bytes < 1.5 * (least + 16 * 136_000)
    assert "Predicted" in repr(result) and not result.depends_on_data


@pytest.mark.slow
def test_a_step_that_fails_says_why():
    with pytest.raises(dl.DlprofError, match=r"could not be traced.*shapes|reduction dim"):
        dl.predict(lambda x: x @ x, torch.ones(2, 3))
