"""llama.cpp's speed of decoding on a Llama model's weights. It has no tokenizer or sampling."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch


def write_gguf(model: torch.nn.Module, file: Path) -> None:
    """For timing only: the rotary halves are not interleaved, as they would be for real use."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rates(
    model: torch.nn.Module, programs: Path, folder: Path, tokens: int
) -> Iterator[tuple[str, float]]:
    def run(program: str, *arguments: object) -> bytes:
        command = [programs / program, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True).stdout

    write_gguf(model, folder / "F32.gguf")
    for kind in ("F32", "Q8_0", "Q4_0"):
        if not (file := folder / f"{kind}.gguf").exists():
            run("llama-quantize", folder / "F32.gguf", file, kind)
        threads = torch.get_num_threads()
        report = run("llama-bench", "-m", file, "-p", 0, "-n", tokens, "-t", threads, "-o", "json")
        yield kind, json.loads(report)[0]["avg_ts"]
