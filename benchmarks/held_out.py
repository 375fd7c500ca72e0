"""Three architectures that are only ever reported: nothing is developed or debugged on them."""

import torch
import transformers

from benchmarks.workloads import Workload


def _trained(model: torch.nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> Workload:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)
    return Workload(model, optimizer, lambda: model(inputs, labels=labels).loss)


def convnext(batch: int = 4) -> Workload:
    config = transformers.ConvNextConfig(hidden_sizes=[48, 96, 192, 384], num_labels=100)
    model = transformers.ConvNextForImageClassification(config)
    return _trained(model, torch.randn(batch, 3, 224, 224), torch.randint(100, (batch,)))


def vit(batch: int = 4) -> Workload:
    config = transformers.ViTConfig(
        hidden_size=384, num_attention_heads=6, intermediate_size=1536, num_labels=100
    )
    model = transformers.ViTForImageClassification(config)
    return _trained(model, torch.randn(batch, 3, 224, 224), torch.randint(100, (batch,)))


def llama(batch: int = 4) -> Workload:
    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=6,
        num_attention_heads=8,
        use_cache=False,
    )
    tokens = torch.randint(8000, (batch, 128))
    return _trained(transformers.LlamaForCausalLM(config), tokens, tokens)


HELD_OUT = {build.__name__: build for build in (convnext, vit, llama)}
