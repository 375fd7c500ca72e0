"""Pretrained models with a small and a large batch each, and held-out data for their quality."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from benchmarks.real_jobs import COMMON

_shared: dict[str, Any] = {"__name__": "made_up_data"}
exec(COMMON, _shared)
reviews = _shared["reviews"]

Batch = dict[str, torch.Tensor]


class Case(NamedTuple):
    name: str
    kind: str
    data: Callable[[str, int, int], Batch]
    """From the model's name, the number of samples and a seed."""
    batches: tuple[int, int]
    output: str


def texts(name: str, count: int, seed: int) -> Batch:
    """One query of 20 tokens, or texts of their natural lengths up to 96, padded."""
    tokenizer, some = transformers.AutoTokenizer.from_pretrained(name), reviews(count + 3, seed)
    some, longest = ([". ".join(some)], 20) if count == 1 else (some[:count], 96)
    return dict(
        tokenizer(some, padding=True, truncation=True, max_length=longest, return_tensors="pt")
    )


def photos(name: str, count: int, seed: int) -> Batch:
    """Random crops of the two photographs that come with scikit-learn."""
    from sklearn.datasets import load_sample_images

    draw, whole = np.random.default_rng(seed), load_sample_images().images
    corners = zip(draw.integers(0, 200, count), draw.integers(0, 410, count), strict=True)
    crops = [whole[draw.integers(2)][y : y + 224, x : x + 224] for y, x in corners]
    pixels = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2)
    return {"pixel_values": ((pixels / 255 - 0.45) / 0.23).contiguous()}


def sounds(name: str, count: int, seed: int) -> Batch:
    """Two seconds of vowel-like tones."""
    draw, seconds = np.random.default_rng(seed), np.arange(32_000) / 16_000
    clips = [
        sum(np.sin(2 * np.pi * pitch * n * seconds) * draw.random() / n for n in range(1, 20))
        * np.sin(draw.uniform(6, 14) * seconds)
        for pitch in draw.uniform(100, 250, count)
    ]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    return dict(extractor(clips, sampling_rate=16_000, return_tensors="pt"))


_LABELS, _IMAGES = "AutoModelForSequenceClassification", "AutoModelForImageClassification"
CASES = {
    "minilm": Case(
        "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", texts, (1, 16), "last_hidden_state"
    ),
    "distilbert": Case(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        _LABELS,
        texts,
        (1, 16),
        "logits",
    ),
    "ner": Case("dslim/bert-base-NER", "AutoModelForTokenClassification", texts, (1, 8), "logits"),
    "dinov2": Case("facebook/dinov2-small", "AutoModel", photos, (1, 4), "pooler_output"),
    "vit": Case("google/vit-base-patch16-224", _IMAGES, photos, (1, 4), "logits"),
    "resnet18": Case("microsoft/resnet-18", _IMAGES, photos, (1, 16), "logits"),
    "resnet50": Case("microsoft/resnet-50", _IMAGES, photos, (1, 8), "logits"),
    "wav2vec2": Case("facebook/wav2vec2-base-960h", "AutoModelForCTC", sounds, (1, 4), "logits"),
}


def model_of(case: Case) -> torch.nn.Module:
    model = getattr(transformers, case.kind).from_pretrained(case.name, dtype=torch.float32)
    for name, weight in model.named_parameters():
        # Only training reads it. The checkpoint lacks it, so it would differ between processes.
        if name.endswith("masked_spec_embed"):
            weight.data.zero_()
    return model.eval()
