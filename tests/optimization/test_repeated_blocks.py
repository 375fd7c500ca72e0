import pytest
import torch
import transformers

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.repeated_blocks import repeated_blocks
from dlprof_jupyter.optimization.subject import Subject


def encoder():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=4, **sizes))


def test_blocks_are_taken_only_where_they_are_most_of_the_model():
    subject = Subject(print, model := encoder(), None)
    assert repeated_blocks(subject, "") == [f"encoder.layer.{n}" for n in range(4)]
    assert repeated_blocks(subject, "encoder") == repeated_blocks(subject, "")
    model.extra = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(40)))
    assert repeated_blocks(subject, "") == []


@pytest.mark.slow
def test_they_are_compiled_once_and_keep_their_own_weights():
    def outcome(model):
        torch.manual_seed(1)
        model(torch.arange(24).view(2, 12)).pooler_output.square().sum().backward()
        return [one.grad for one in model.parameters()]

    model, counts = encoder(), torch._dynamo.utils.counters["stats"]
    before, blocks = counts["unique_graphs"], repeated_blocks(Subject(print, model, None), "")
    undo = dl.apply_remedies(model=model, compile=blocks, tuned_kernels=True)
    try:
        found = outcome(model)
    finally:
        undo()
    assert counts["unique_graphs"] == before + 1
    torch.testing.assert_close(found, outcome(encoder()), rtol=1e-3, atol=1e-4)
