"""Tiny Hugging Face models with random weights, and batches for them."""

import torch
import transformers

_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
_SIZES |= {"num_hidden_layers": 2, "vocab_size": 1000, "initializer_range": 0.1}


def encoder(kind=transformers.BertForSequenceClassification):
    torch.manual_seed(0)
    return kind(transformers.BertConfig(**_SIZES, max_position_embeddings=128)).eval()


def writer(family="llama"):
    torch.manual_seed(0)
    if family == "t5":
        sizes = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4}
        config = transformers.T5Config(**sizes, vocab_size=1000, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config).eval()
    own = {
        "llama": {"num_key_value_heads": 2},
        "mistral": {"num_key_value_heads": 2, "sliding_window": 64},
        "gpt2": {"bos_token_id": 1, "eos_token_id": 2},
    }
    config = transformers.AutoConfig.for_model(family, **_SIZES, **own[family], pad_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokens(*lengths, on_left=False):
    ids = torch.randint(3, 1000, (len(lengths), max(lengths)))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if on_left else mask
    return {"input_ids": ids * mask, "attention_mask": mask}
