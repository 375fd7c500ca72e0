"""What we add to an engine's call, guards included, between calls that empty the caches.

python -m benchmarks.engine_call [CASE...]
"""

import statistics
import sys
import time

import torch

import dlprof_jupyter as dl
from benchmarks.inference_cases import CASES, model_of
from dlprof_jupyter.optimization.engines.libraries import library

CALLS = {
    "openvino": lambda: (library("openvino").InferRequest, "infer"),
    "onnxruntime": lambda: (library("onnxruntime").InferenceSession, "run_with_iobinding"),
}


def added_microseconds(name: str, engine: str) -> float:
    case, inside, added = CASES[name], [], []
    model, batch = model_of(case), case.data(case.name, 1, 0)
    dl.apply_remedies(model=model, **{engine: True})
    model(**batch)
    owner, method = CALLS[engine]()
    original = getattr(owner, method)

    def timed(*args, **kwargs):
        started = time.perf_counter()
        original(*args, **kwargs)
        inside.append(time.perf_counter() - started)

    setattr(owner, method, timed)
    for _ in range(200):
        started = time.perf_counter()
        model(**batch)
        added.append(time.perf_counter() - started - inside.pop())
    setattr(owner, method, original)
    return 1e6 * statistics.median(added)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or ("minilm", "distilbert", "resnet50"):
        print(name, *(f"{one} {added_microseconds(name, one):.0f} µs" for one in CALLS), flush=True)
