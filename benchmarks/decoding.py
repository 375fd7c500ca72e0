"""`generate` after dl.optimize against eager, each in its own process.

python -m benchmarks.decoding [--allow int8,int4] [--llama-cpp FOLDER] [--context N] [MODEL...]

Quality is the rise in perplexity along the tokens that the original writes for prompts that the
search never saw. FOLDER holds llama-bench and llama-quantize, and needs the gguf package.
--context also times SmolLM2's tokens after a prompt of N, with the static cache and without.
"""

import argparse
import math
import shutil
import statistics
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import transformers

import dlprof_jupyter as dl
from benchmarks import decoding as importable
from benchmarks import llama_cpp
from benchmarks.inference_cases import reviews, sounds
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.optimization.engines.program import STATIC_FILE
from dlprof_jupyter.trials.pool import Pool
from dlprof_jupyter.trials.timing import speedup_of

TOKENS, ROUNDS = 64, 7
MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
}


class Writer:
    def __init__(self, name: str, plan: Path | None = None) -> None:
        self.name, (self.source, kind) = name, MODELS[name]
        self.model = getattr(transformers, kind).from_pretrained(self.source, dtype=torch.float32)
        if plan:
            dl.apply_remedies(model=self.model, saved=plan)
        self.timed = self.prompt(500)

    def prompt(self, seed: int) -> dict:
        if self.name == "whisper":
            return {**sounds(self.source, 1, seed), "language": "en"}
        start = "translate English to German" if self.name == "t5" else "Someone wrote"
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.source)
        return dict(tokenizer(f"{start}: {'. '.join(reviews(2, seed))}.", return_tensors="pt"))

    def write(self, prompt: dict, **options) -> None:
        self.model.generate(
            **prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False, **options
        )

    def seconds(self) -> float:
        started = time.perf_counter()
        self.write(self.timed)
        return time.perf_counter() - started

    def ms_a_token(self, context: int) -> float:
        stamps = []

        def stamp(_, scores: torch.Tensor) -> torch.Tensor:
            stamps.append(time.perf_counter())
            return scores

        tokens = torch.randint(100, 10_000, (1, context))
        prompt = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        self.write(prompt, logits_processor=[stamp])
        return 1e3 * statistics.median(b - a for a, b in pairwise(stamps))

    def surprise(self, tokens: list[int] | None = None) -> tuple[list[int], float]:
        """The tokens written, which are `tokens` if given, and their mean loss."""
        written, losses = [], []

        def follow(_, scores: torch.Tensor) -> torch.Tensor:
            written.append(tokens[len(written)] if tokens else int(scores[0].argmax()))
            losses.append(-float(scores[0].log_softmax(0)[written[-1]]))
            return torch.full_like(scores, -torch.inf).index_fill_(1, torch.tensor(written[-1:]), 0)

        for seed in range(1000, 1004):
            self.write(self.prompt(seed), logits_processor=[follow])
        return written, statistics.mean(losses)


def measure(name: str, options: argparse.Namespace) -> None:
    writer = Writer(name)
    prompts = [writer.prompt(seed) for seed in range(3)]
    with tempfile.TemporaryDirectory() as place, Pool(Deadline(3600)) as pool:
        started = time.perf_counter()
        result = dl.optimize(
            lambda: [writer.write(one) for one in prompts], allow=options.allow, only=options.only
        )
        took = time.perf_counter() - started
        print(result, flush=True)
        result.save(plan := Path(place, "plan"))
        eager, ours = (pool.host(partial(importable.Writer, name, one)) for one in (None, plan))
        tokens, before = eager.call(importable.Writer.surprise)
        _, after = ours.call(importable.Writer.surprise, tokens)
        pairs = [
            (eager.call(importable.Writer.seconds), ours.call(importable.Writer.seconds))
            for _ in range(ROUNDS)
        ]
        rates = [TOKENS / statistics.median(side) for side in zip(*pairs, strict=True)]
        print(
            f"{name}: {rates[0]:.0f} and {rates[1]:.0f} tokens a second, "
            f"{speedup_of(pairs).ratio:.2f}x; perplexity {math.expm1(after - before):+.2%}; "
            f"with {'+'.join(result.remedies)} after {took:.0f} s\n",
            flush=True,
        )
        if options.context and name == "smollm2":
            ignored = shutil.ignore_patterns(STATIC_FILE)
            without = shutil.copytree(plan, Path(place, "copying"), ignore=ignored)
            hosts = (eager, pool.host(partial(importable.Writer, name, without)), ours)
            rounds = [
                [one.call(importable.Writer.ms_a_token, options.context) for one in hosts]
                for _ in range(3)
            ]
            times = [round(statistics.median(side), 1) for side in zip(*rounds, strict=True)]
            print(f"ms a token, eager, copying the cache and static: {times}", flush=True)
        if options.llama_cpp and name == "smollm2":
            for kind, rate in llama_cpp.rates(writer.model, options.llama_cpp, Path(place), TOKENS):
                print(f"llama.cpp in {kind}: {rate:.0f} tokens a second", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allow", type=lambda words: words.split(","), default=())
    parser.add_argument("--only", type=lambda names: names.split(","), help="remedies to search")
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--context", type=int)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    for name in (options := parser.parse_args()).names:
        measure(name, options)
