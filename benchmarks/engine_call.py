"""What we add to an engine's call, guards included, between calls that empty the caches.

python -m benchmarks.engine_call [CASE...]
"""

import statistics
import sys
import time
from unittest import mock

import torch

import dlprof_jupyter as dl
from benchmarks.inference_cases import CASES, model_of
from dlprof_jupyter.optimization.engines import in_onnxruntime, in_openvino

SESSIONS = {"openvino": in_openvino._Session, "onnxruntime": in_onnxruntime._Session}


def added_microseconds(name: str, engine: str, runs_engine: bool) -> float:
    """Without the engine's work in between, our code and data stay in the caches."""
    case, inside, added = CASES[name], [], []
    model, batch = model_of(case), case.data(case.name, 1, 0)
    bound = SESSIONS[engine].bound

    def timed(*arguments):
        run = bound(*arguments)

        def timed_run():
            started = time.perf_counter()
            if runs_engine or len(added) < 5:
                run()
            inside.append(time.perf_counter() - started)

        return timed_run

    with mock.patch.object(SESSIONS[engine], "bound", timed):
        dl.apply_remedies(model=model, **{engine: True})
        for _ in range(200):
            started = time.perf_counter()
            model(**batch)
            added.append(time.perf_counter() - started - inside.pop())
    return 1e6 * statistics.median(added)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or ("minilm", "distilbert", "resnet50"):
        for engine in SESSIONS:
            cold, warm = (added_microseconds(name, engine, runs) for runs in (True, False))
            print(f"{name} in {engine}: {cold:.0f} µs; {warm:.0f} µs with warm caches", flush=True)
