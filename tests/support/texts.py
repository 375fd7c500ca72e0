"""Tiny language models with random weights, and texts of known lengths."""

import torch
import transformers

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(59))]
LENGTHS = [2, 30, 3, 5, 4, 28, 2, 3, 6, 2, 26, 4, 3, 5, 2, 24]


def texts(lengths=LENGTHS):
    return [" ".join(WORDS[5 + (n + k) % 59] for k in range(one)) for n, one in enumerate(lengths)]


def tokenizer():
    return transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})


def classifier():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    config.initializer_range = 0.5
    return transformers.BertForSequenceClassification(config).eval()


def llama(width=32):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2}
    tokens = {"pad_token_id": 0, "eos_token_id": None}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes, **tokens)
    return transformers.LlamaForCausalLM(config).eval()


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def prompt(rows=1, length=6):
    ids = torch.randint(2, 64, (rows, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
